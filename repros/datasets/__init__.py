"""The cases about datasets."""
