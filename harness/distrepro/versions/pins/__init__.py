"""Reads the pins in requirements files, lock files and package lists."""
