"""Keeps a script from the user's files, processes and network, with Linux's namespaces."""
