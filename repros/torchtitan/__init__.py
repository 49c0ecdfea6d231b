"""The cases about torchtitan."""
