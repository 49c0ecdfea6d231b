"""torchtitan."""

PRELOAD = ("torch._dynamo",)  # the first operation on a DTensor imports it
