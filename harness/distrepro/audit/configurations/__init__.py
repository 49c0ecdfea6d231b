"""Users' DeepSpeed and accelerate files. `reading` says what one holds, and `plans` what hunts make of it."""
