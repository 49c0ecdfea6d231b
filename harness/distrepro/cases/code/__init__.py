"""A case's code, read without running it: what it can reach, a digest of that, and a script of it."""
