"""The cases about transformers."""
