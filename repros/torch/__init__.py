"""The cases about torch."""
