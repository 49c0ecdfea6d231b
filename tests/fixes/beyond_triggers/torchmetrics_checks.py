"""The torchmetrics fix, on three ranks."""

import itertools

import numpy
import torch
from torchmetrics import Metric
from torchmetrics.retrieval import RetrievalMAP
from torchmetrics.utilities.exceptions import TorchMetricsUserError

import distrepro_fixes


class Keeper(Metric):
    """Has each kind of state, so that the gathers of all of them must line up."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.add_state("count", default=torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("kept", default=[], dist_reduce_fx=None)
        self.add_state("longest", default=[], dist_reduce_fx=lambda parts: max(parts, key=len))

    def update(self, element):
        self.count += 1
        self.kept.append(element)
        self.longest.append(element)

    def compute(self):
        return int(self.count), [element.tolist() for element in self.kept], self.longest.tolist()


def element(rank, update):
    return torch.full([1 + rank + 3 * update], 10 * rank + update)


def expected_of(updates_by_rank):
    kept = [
        element(rank, update).tolist()
        for update in range(max(updates_by_rank.values()))
        for rank, updates in updates_by_rank.items()
        if update < updates
    ]
    return len(kept), kept, max(kept, key=len)


def check_any_lengths_merge_in_the_order_that_equal_lengths_have(folder):
    rank = torch.distributed.get_rank()
    with distrepro_fixes.apply("torchmetrics-3336"):
        for updates in filter(any, itertools.product(range(3), repeat=3)):
            metric = Keeper()
            for update in range(updates[rank]):
                metric.update(element(rank, update))
            assert metric.compute() == expected_of(dict(enumerate(updates))), updates
            assert len(metric.kept) == updates[rank], "the rank's own state did not come back"


def check_a_metric_of_some_ranks_leaves_the_others_out(folder):
    rank, group = torch.distributed.get_rank(), torch.distributed.new_group([1, 2])
    if rank:
        metric = Keeper(process_group=group)
        for update in range(rank):
            metric.update(element(rank, update))
        with distrepro_fixes.apply("torchmetrics-3336"):
            assert metric.compute() == expected_of({1: 1, 2: 2})


def check_a_retrieval_metric_equals_that_of_one_process(folder):
    shared, alone = RetrievalMAP(), RetrievalMAP(sync_on_compute=False)
    generator = torch.Generator().manual_seed(0)
    for owner in [0, 0, 0, 2]:
        scores = torch.rand(6, generator=generator)
        batch = scores, torch.rand(6, generator=generator) > 0.5, torch.arange(6) % 2
        alone.update(*batch)
        if owner == torch.distributed.get_rank():
            shared.update(*batch)
    with distrepro_fixes.apply("torchmetrics-3336"):
        torch.testing.assert_close(shared.compute(), alone.compute())


def check_uneven_lists_of_other_things_are_refused_on_every_rank(folder):
    metric = Keeper()
    for _ in range(torch.distributed.get_rank()):
        metric.update({"boxes": torch.ones(2)})
    refusal = numpy.testing.assert_raises_regex(TorchMetricsUserError, r"ranks hold \[0, 1, 2\] tensors")
    with distrepro_fixes.apply("torchmetrics-3336"), refusal:
        metric.compute()


def check_a_metric_need_not_be_on_its_inputs_device(folder):
    def compute():
        metric = Keeper()
        metric.update(element(torch.distributed.get_rank(), 0))
        metric._device = torch.device("meta")  # which gloo refuses, as NCCL refuses the CPU
        return metric.compute()

    expected = compute()
    with distrepro_fixes.apply("torchmetrics-3336"):
        assert compute() == expected
