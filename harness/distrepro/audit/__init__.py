"""Looks a project's pins up in results."""
