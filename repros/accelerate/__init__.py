"""The cases about accelerate."""
