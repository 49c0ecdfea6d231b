"""Reads DeepSpeed's and accelerate's configuration files."""
