"""Each check on a model of ten million weights. A rank writes down its time and the memory that it added."""

import json
import resource
import sys
import time
from collections.abc import Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist

from distrepro.invariants import (
    assert_replicas_agree,
    assert_step_matches_reference,
    assert_training_matches_reference,
)


def by_hand(model: Any) -> None:
    for weight in model.state_dict().values():
        first = weight.clone()
        dist.broadcast(first, 0)
        torch.testing.assert_close(weight, first, rtol=0, atol=0)


def loss(model: Any, batch: Any) -> Any:
    return model(batch).mean()


def batch_for(model: Any) -> Any:
    return torch.full((1, model[0].in_features), 100.0 * (dist.get_rank() + 1))


def ddp_step(model: Any, optimizer: Any) -> None:
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    loss(wrapped, batch_for(model)).backward()
    optimizer.step()


def one_step(model: Any) -> None:
    assert_step_matches_reference(model, [batch_for(model)], loss, ddp_step)


def training(model: Any) -> None:
    def optimizer(model: Any) -> Any:
        return torch.optim.SGD(model.parameters(), lr=0.1)

    def train(model: Any) -> Iterator[Any]:
        ddp_step(model, optimizer(model))
        yield model

    assert_training_matches_reference(model, [[batch_for(model)]], loss, train, optimizer=optimizer)


CHECKS: dict[str, Any] = {
    "by_hand": by_hand,
    "replicas": assert_replicas_agree,
    "step": one_step,
    "training": training,
}


def new_model(width: int) -> Any:
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(10)))


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("repeat", range(3))
def test_check(name: str, repeat: int) -> None:
    CHECKS[name](new_model(4))  # the first call imports
    model = new_model(1000)
    dist.barrier()
    memory, wall, cpu = peak_mebibytes(), time.perf_counter(), time.process_time()
    CHECKS[name](model)
    figures = [name, time.perf_counter() - wall, time.process_time() - cpu, peak_mebibytes() - memory]
    with open("figures", "a") as file:
        print(json.dumps(figures), file=file)
