"""The cases about trl."""
