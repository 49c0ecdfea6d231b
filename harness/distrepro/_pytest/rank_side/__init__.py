"""The plugin in the pytest that runs in the zygote and on the ranks."""
