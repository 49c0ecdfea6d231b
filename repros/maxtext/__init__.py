"""The cases about maxtext."""
