"""The cases about pytorch-ignite."""
