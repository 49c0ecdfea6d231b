"""The fix for `gather_for_metrics` under a sampler of another length than its dataset."""

from common import start
from torch.utils.data import BatchSampler, DataLoader, Sampler

import distrepro_fixes
from distrepro_repros._accelerate import gathered_for_metrics

FIX = "accelerate-partial-sampler-metrics"


def check_the_chosen_samples_are_gathered_once(size, count, per_rank, split, drop_last, stateful):
    accelerator = start(split_batches=split, use_stateful_dataloader=stateful)
    step = per_rank * accelerator.num_processes
    chosen = [7 * position % size for position in range(count)]  # fewer than the dataset has, or more
    loader = DataLoader(range(size), step if split else per_rank, sampler=chosen, drop_last=drop_last)
    with distrepro_fixes.apply(FIX):
        got = gathered_for_metrics(accelerator, accelerator.prepare(loader))
    expected = chosen[: count - count % step] if drop_last else chosen
    assert got == expected, f"gathered {got}, expected {expected}"


class WithoutLength(Sampler):
    def __iter__(self):
        return iter(range(7))

    def __len__(self):
        raise NotImplementedError


class Pairs(BatchSampler):
    """Its sampler counts batches, not samples."""

    def __iter__(self):
        return ([2 * pair, 2 * pair + 1] for pair in self.sampler)


def check_other_samplers_are_left_alone():
    accelerator = start()
    loaders = {
        7: DataLoader(range(7), batch_size=2, sampler=WithoutLength()),
        6: DataLoader(range(6), batch_sampler=Pairs(range(3), 2, drop_last=False)),
    }
    with distrepro_fixes.apply(FIX):
        for size, loader in loaders.items():
            got = gathered_for_metrics(accelerator, accelerator.prepare(loader))
            assert got == list(range(size)), f"gathered {got} of {size} samples"
