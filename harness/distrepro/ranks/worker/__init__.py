"""Code that runs in the zygote and the ranks. It needs only the standard library."""
