"""A case's code, read without running it: what it can reach, and a digest of that."""
