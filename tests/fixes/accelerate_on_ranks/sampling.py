"""The fix for `gather_for_metrics` under a sampler of another length than its dataset."""

import itertools

import torch
from common import Stream, start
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


def check_other_samplers_are_counted():
    accelerator = start()
    for size in (6, 7, 13):
        loaders = {
            7: DataLoader(range(max(size, 7)), batch_size=2, sampler=WithoutLength()),
            6: DataLoader(range(size), batch_sampler=Pairs(range(3), 2, drop_last=False)),
        }
        with distrepro_fixes.apply(FIX):
            for count, loader in loaders.items():
                got = gathered_for_metrics(accelerator, accelerator.prepare(loader))
                assert got == list(range(count)), f"gathered {got} of {count} samples"


def twice_as_objects(accelerator, batch):
    return accelerator.gather_for_metrics([(sample, side) for sample in batch.tolist() for side in (0, 1)])


def twice_as_tensors(accelerator, batch):
    rows = torch.cartesian_prod(batch, torch.arange(2))
    return map(tuple, accelerator.gather_for_metrics({"rows": rows})["rows"].tolist())


def check_no_result_is_dropped():
    """With two results for each sample. A script can drop repeats, and cannot get back what was cut."""

    def assert_all_gathered(accelerator, loader, samples, gather=twice_as_objects):
        got = {result for batch in loader for result in gather(accelerator, batch)}
        assert got >= set(itertools.product(samples, (0, 1))), f"gathered {sorted(got)} for {samples}"

    def part(accelerator, count):
        return accelerator.prepare(DataLoader(range(16), batch_size=2, sampler=range(count)))

    with distrepro_fixes.apply(FIX):
        accelerator = start(even_batches=False)
        assert_all_gathered(accelerator, part(accelerator, 7), range(7))
        accelerator = start()
        for count, gather in itertools.product((5, 6, 7), (twice_as_objects, twice_as_tensors)):
            assert_all_gathered(accelerator, part(accelerator, count), range(count), gather)
    with distrepro_fixes.apply("accelerate-4235"):
        rest = accelerator.skip_first_batches(part(accelerator, 7), 1)
        assert_all_gathered(accelerator, rest, range(2 * accelerator.num_processes, 7))
    if accelerator.num_processes > 1:
        with distrepro_fixes.apply("accelerate-4359"):
            accelerator = start(dispatch_batches=False)
            assert_all_gathered(
                accelerator, accelerator.prepare(DataLoader(Stream(7), batch_size=2)), range(7)
            )


def check_a_whole_dataset_is_still_cut_by_accelerate():
    accelerator = start()
    with distrepro_fixes.apply(FIX):
        loader = accelerator.prepare(DataLoader(range(7), batch_size=4))
        sizes = [len(accelerator.gather_for_metrics(torch.ones(4))) for _ in loader]  # as Trainer's loss
    assert sizes == [4, 3], sizes
