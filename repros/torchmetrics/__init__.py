"""The cases about torchmetrics."""
