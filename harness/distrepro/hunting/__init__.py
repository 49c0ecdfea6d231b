"""Draws examples, runs them on ranks, and shrinks and groups those that fail. It knows no framework."""
