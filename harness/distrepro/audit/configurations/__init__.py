"""DeepSpeed and accelerate files. `reading` says what one holds, and `planning` what to hunt for it."""
