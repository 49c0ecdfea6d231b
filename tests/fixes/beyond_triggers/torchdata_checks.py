"""The fix for a loader that is restored at an epoch's end, on states from before it."""

from itertools import islice, product

import torch
from torch.utils.data import BatchSampler, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import distrepro_fixes


def check_two_more_passes_are_those_of_the_unbroken_loader(folder):
    for shuffle, drop_last, steps in product((False, True), (False, True), (1, 2, None)):
        first, second = (StatefulDataLoader(range(7), 2, shuffle, drop_last=drop_last) for _ in range(2))
        batches = iter(first)
        list(islice(batches, steps))
        second.load_state_dict(first.state_dict())
        unbroken = [[each.tolist() for each in loader] for loader in (batches if steps else first, first)]
        with distrepro_fixes.apply("torchdata-1437"):
            resumed = [[each.tolist() for each in second] for _ in range(2)]
        assert resumed == unbroken, (shuffle, drop_last, steps, resumed, unbroken)


def check_a_batch_sampler_without_a_state_draws_no_extra_shuffle(folder):
    """accelerate's is one."""
    generator = torch.Generator().manual_seed(0)
    batches = BatchSampler(RandomSampler(range(8), generator=generator), 2, drop_last=False)
    first, second = (StatefulDataLoader(range(8), batch_sampler=batches) for _ in range(2))
    list(first)
    second.load_state_dict(first.state_dict())
    saved, unbroken = generator.get_state(), [each.tolist() for each in first]
    generator.set_state(saved)
    with distrepro_fixes.apply("torchdata-1437"):
        assert [each.tolist() for each in second] == unbroken
