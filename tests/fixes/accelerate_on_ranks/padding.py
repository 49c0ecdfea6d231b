"""accelerate-4359 and accelerate-4235."""

import logging.handlers

from common import Stream, Unsized, start
from torch.utils.data import DataLoader

import distrepro_fixes
from distrepro_repros._accelerate import gathered_for_metrics


def prepare(dataset, per_rank, split_batches=False, **options):
    accelerator = start(dispatch_batches=False, split_batches=split_batches)
    step_size = per_rank * accelerator.num_processes
    loader = DataLoader(dataset, batch_size=step_size if split_batches else per_rank, **options)
    return accelerator, accelerator.prepare(loader), step_size


def check_a_stream_is_gathered_once(size, per_rank, split_batches, drop_last):
    with distrepro_fixes.apply("accelerate-4359"):
        accelerator, loader, step_size = prepare(Stream(size), per_rank, split_batches, drop_last=drop_last)
        kept = size - size % step_size if drop_last else size
        for epoch in range(2):
            gathered = gathered_for_metrics(accelerator, loader)
            assert gathered == list(range(kept)), f"epoch {epoch} gathered {gathered}"
            sizes = loader.total_batch_size, loader.total_dataset_length, loader.remainder
            assert sizes == (step_size, size, -1 if drop_last else size % step_size), sizes


def check_an_unsized_stream_is_left_alone():
    def gathered():
        return gathered_for_metrics(*prepare(Unsized(7), 2)[:2])

    padded = gathered()
    assert len(padded) > 7, padded
    with distrepro_fixes.apply("accelerate-4359"):
        assert gathered() == padded


def check_workers_give_the_right_samples_or_a_warning():
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("distrepro_fixes").addHandler(log)

    def gathered(size, workers, **options):
        accelerator, loader, _ = prepare(Stream(size), 4, num_workers=workers, **options)
        return sorted(gathered_for_metrics(accelerator, loader))

    with distrepro_fixes.apply("accelerate-4359"):
        assert gathered(10, 1) == list(range(10))
        assert gathered(16, 2) == list(range(16))  # neither worker pads
        assert gathered(18, 2, drop_last=True) == list(range(16))
        assert not log.buffer, log.buffer
        # At 24 the global batch divides the length, and still each worker pads its 12.
        for size in (10, 24):
            assert len(gathered(size, 2)) > size
            message = log.buffer.pop().getMessage()
            assert "num_workers=0 or 1" in message, message
        _, loader, _ = prepare(Stream(10), 4, num_workers=2)
        assert sum(1 for _ in loader) == 2, "training on such a loader must still work"


def check_a_skipped_loader_is_gathered_once(is_stream, per_rank, split_batches, drop_last, skipped, extra):
    step_size = per_rank * start().num_processes
    size = (skipped + 1) * step_size + extra
    with distrepro_fixes.apply("accelerate-4235"), distrepro_fixes.apply("accelerate-4359"):
        dataset = Stream(size) if is_stream else range(size)
        accelerator, loader, _ = prepare(dataset, per_rank, split_batches, drop_last=drop_last)
        gathered = gathered_for_metrics(accelerator, accelerator.skip_first_batches(loader, skipped))
    kept = size - size % step_size if drop_last else size
    assert gathered == list(range(skipped * step_size, kept)), f"gathered {gathered} of {size}"
