"""A metric's list state with `dist_reduce_fx=None` is synchronised by one gather for each of its elements.
When ranks have called `update` a different number of times, as with an uneven last batch, the rank with the
longer list waits for gathers that the others never make. The retrieval and detection metrics have such
states. `compute` should count every rank's updates, or refuse on every rank with an error that says that
the lengths differ.
"""

import re
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from distrepro.cases import Case
from distrepro.invariants import assert_replicas_agree

CASE = Case(
    id="torchmetrics-3336",
    package="torchmetrics",
    title="compute hangs when ranks' list states differ in length",
    link="https://github.com/Lightning-AI/torchmetrics/issues/3336",
    kind="hang",
    when="Ranks have different numbers of batches, and a metric keeps lists with dist_reduce_fx=None, as "
    "those for retrieval and detection do.",
    harm="compute never returns on some ranks, and leaves out updates on the others.",
    symptom=r"(?s)(hang|mismatch): .*in _sync_dist",
    timeout=3,
    features=["metrics"],
    signs=["torchmetrics"],
    at_fault="torchmetrics.metric:Metric._sync_dist",
)

# A refusal counts only if it names the state, and what is wrong with it.
UNEVEN_LISTS = re.compile(r"(?is)^(?=.*\bbatches\b)(?=.*\b(lengths?|number of|uneven|unequal)\b)")


class SumOfBatches(Metric):
    def __init__(self) -> None:
        super().__init__()
        self.add_state("batches", default=[], dist_reduce_fx=None)

    def update(self, batch: Any) -> None:
        self.batches.append(batch)

    def compute(self) -> Any:
        return torch.cat(self.batches).sum()


def updated(updates_by_rank: list[int], rank: int, device: Any) -> tuple[Any, float]:
    """This rank's metric and the right total. Each update is its own power of two, so a lost one shows."""
    metric = SumOfBatches().to(device)
    for update in range(updates_by_rank[rank]):
        metric.update(torch.tensor([2.0 ** (sum(updates_by_rank[:rank]) + update)], device=device))
    return metric, 2.0 ** sum(updates_by_rank) - 1


def control(rank: int, world_size: int, rank_device: Any) -> None:
    metric, expected = updated([2] * world_size, rank, rank_device)
    total = metric.compute().item()
    assert_replicas_agree(total)
    assert total == expected, f"the total is {total}, expected {expected}"


def trigger(rank: int, world_size: int, rank_device: Any) -> None:
    metric, expected = updated([2] + [1] * (world_size - 1), rank, rank_device)
    waiting_room = torch.distributed.new_group(backend="gloo")
    try:
        total = metric.compute().item()
    except TorchMetricsUserError as error:
        if not UNEVEN_LISTS.search(str(error)):
            raise
        total = "refused"
    # In a group of its own, or a rank that has finished would answer the gather of one that is stuck.
    torch.distributed.barrier(waiting_room)
    assert_replicas_agree(total)
    assert total in (expected, "refused"), f"the total is {total}, expected {expected}"
