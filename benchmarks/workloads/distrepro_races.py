"""Times a few things that tests do. Rank 0 writes the seconds down."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def seconds_each(action: Callable[[], object], count: int) -> float:
    action()
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - began) / count


def training_step(width: int, rows: int) -> Callable[[], None]:
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(rows, width)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


@pytest.mark.ranks(2)
def test_costs(rank: int) -> None:
    small = torch.zeros(4)
    seconds = {
        "adding two small tensors": seconds_each(lambda: small + small, 20_000),
        "a small all-reduce": seconds_each(lambda: dist.all_reduce(small), 1000),
        "a DDP step, four layers 16 wide": seconds_each(training_step(16, 8), 100),
        "a DDP step, four layers 1,024 wide": seconds_each(training_step(1024, 256), 10),
    }
    if rank == 0:
        Path("seconds.json").write_text(json.dumps(seconds))
