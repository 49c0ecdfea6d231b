"""Each check on a model of ten million weights. A rank writes down its time and the memory that it added."""

import copy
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


def batch_for(model: Any, rank: int) -> Any:
    return torch.full((1, model[0].in_features), 100.0 * (rank + 1))


def sgd(model: Any) -> Any:
    return torch.optim.SGD(model.parameters(), lr=0.1)


def ddp_step(model: Any, optimizer: Any) -> None:
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    loss(wrapped, batch_for(model, dist.get_rank())).backward()
    optimizer.step()


def step_by_hand(model: Any) -> None:
    """The least that a test of a step does: the step, the same on a copy, and a comparison."""
    reference = copy.deepcopy(model)
    for weight in reference.state_dict().values():
        dist.broadcast(weight, 0)
    ddp_step(model, sgd(model))
    for rank in range(dist.get_world_size()):
        (loss(reference, batch_for(model, rank)) / dist.get_world_size()).backward()
    sgd(reference).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def one_step(model: Any) -> None:
    assert_step_matches_reference(model, [batch_for(model, dist.get_rank())], loss, ddp_step)


def training(model: Any) -> None:
    def train(model: Any) -> Iterator[Any]:
        ddp_step(model, sgd(model))
        yield model

    assert_training_matches_reference(
        model, [[batch_for(model, dist.get_rank())]], loss, train, optimizer=sgd
    )


CHECKS: dict[str, Any] = {
    "by_hand": by_hand,
    "replicas": assert_replicas_agree,
    "step_by_hand": step_by_hand,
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
