"""The plugin in the pytest that the user started."""
