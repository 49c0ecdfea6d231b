"""`compute` sums a metric's counters over the ranks, and leaves the sums in their place. Later updates add to
those sums, and the next `compute` sums them over the ranks again. What came before the first `compute` then
counts once for every rank.
"""

import math

import torch
from ignite.metrics import Accuracy

from distrepro.cases import Case

CASE = Case(
    id="pytorch-ignite-2803",
    package="pytorch-ignite",
    title="After a compute, a metric counts its earlier samples once for each rank",
    link="https://github.com/pytorch/ignite/pull/2803",
    kind="silent",
    when="A metric is computed, updated and computed again with no reset in between.",
    harm="The result leans towards the earlier samples, the more so the more ranks there are.",
    symptom=r"the first batch counts \d+ times",
    features=["metrics"],
    signs=["ignite"],
    at_fault="ignite.metrics.metric:sync_all_reduce",
    no_patch="The faulty decorator is built into each metric's class as that is defined, your own too.",
)


def check(rank: int, world_size: int, device: torch.device, *, computes_midway: bool) -> None:
    metric = Accuracy(device=device)
    labels = torch.ones(4, dtype=torch.long, device=device)
    metric.update((labels, labels))  # right on every rank
    if computes_midway:
        metric.compute()
    metric.update((labels if rank == 0 else 1 - labels, labels))  # right on rank 0 alone

    def accuracy(first_counts: int) -> float:
        return (first_counts * world_size + 1) / (first_counts * world_size + world_size)

    got, expected = metric.compute(), accuracy(1)
    assert not math.isclose(got, accuracy(world_size), rel_tol=1e-6), (
        f"the first batch counts {world_size} times: the accuracy is {got}, expected {expected}"
    )
    assert math.isclose(got, expected, rel_tol=1e-6), f"the accuracy is {got}, expected {expected}"


def control(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, computes_midway=False)


def trigger(rank: int, world_size: int, rank_device: torch.device) -> None:
    check(rank, world_size, rank_device, computes_midway=True)
