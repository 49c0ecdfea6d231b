"""Hugging Face accelerate."""

# Without it, a plain `Accelerator()` on CPU takes each rank for a job of its own.
CPU_ENVIRONMENT = {"ACCELERATE_USE_CPU": "true"}
