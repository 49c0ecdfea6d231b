"""The cases about flax."""
