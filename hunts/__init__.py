"""The hunts of `distrepro hunt`. `distrepro.hunting.example` says how one is written."""

from distrepro.hunting.example import Hunt

HUNTS = [
    Hunt("deepspeed", "deepspeed", "distrepro_hunts.deepspeed"),
    Hunt("accelerate", "accelerate", "distrepro_hunts.accelerate", requires=("torchdata",)),
    Hunt("dtensor", "torch", "distrepro_hunts.dtensor"),
    Hunt("fsdp", "torch", "distrepro_hunts.fsdp"),
    Hunt("trainer", "transformers", "distrepro_hunts.trainer", requires=("accelerate",)),
]
