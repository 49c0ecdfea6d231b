"""DeepSpeed and accelerate files.

`reading` says what one holds, `planning` what to hunt for it, and `triggers` which known bugs it rules out.
"""
