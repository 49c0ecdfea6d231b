"""A hunt whose examples cost little, and end in each way that leaves something to keep."""

import torch
import torch.distributed as distributed

from distrepro.hunting.example import Example, Hunt, Option

OPTIONS = {"length": Option(*range(1, 100), chance=1.0), **{name: Option(0, 1, 2) for name in "abcdef"}}


def run(example: Example) -> None:
    total = torch.ones(example["length"])
    distributed.all_reduce(total)
    a, b, c, d, e, f = (example[name] for name in "abcdef")
    if a and b:
        raise NotImplementedError("a planted refusal")
    if c and d:
        total.view(-1, 1000)
    assert total[0] + (e == f == 2) == example.world_size, "a planted wrong sum"


HUNT = Hunt(package="torch", options=OPTIONS, run=run)
