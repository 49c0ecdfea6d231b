"""Runs pytest items on ranks."""
