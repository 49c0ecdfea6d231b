"""One example of a hunt under torchrun: hunt_example.py NAME OPTIONS FOLDER"""

import importlib
import json
import sys
from pathlib import Path

import torch.distributed as distributed

from distrepro import frameworks
from distrepro.hunting.example import Example

name, options, folder = sys.argv[1:]
hunt = importlib.import_module(f"distrepro_hunts.{name}").HUNT
distributed.init_process_group("gloo")
if start := frameworks.package(hunt.package).start:
    start()
rank, world_size = distributed.get_rank(), distributed.get_world_size()
hunt.run(Example(hunt.options, json.loads(options), rank, world_size, lambda: Path(folder)))
print("the example passed")
