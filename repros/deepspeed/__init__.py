"""The cases about deepspeed."""
