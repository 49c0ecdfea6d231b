"""The cases about grain."""
