"""The cases about torchdata."""
