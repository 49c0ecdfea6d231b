"""The cases about jax."""
