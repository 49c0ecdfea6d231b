"""The cases about pytorch-lightning."""
