"""The fixes for skipping batches, for a batch sampler's epoch, and for a loop that is left early."""

import itertools

from common import start
from harmless import assert_unchanged
from resuming import fixes
from torch.utils.data import DataLoader

from distrepro_repros._accelerate import samples_of
from distrepro_repros.accelerate._resuming import Stream, gathered
from distrepro_repros.accelerate.accelerate_batch_sampler_epoch import SAMPLES, RotatingBatches


def check_skips_leave_the_rest_of_the_epoch():
    with fixes("dispatch-skip-first-batches", "skip-twice-iterable"):
        for dispatch, split, is_stream in itertools.product((False, True), repeat=3):
            accelerator = start(dispatch_batches=dispatch, split_batches=split)
            step = 2 * accelerator.num_processes
            samples = list(range(6 * step))
            whole = accelerator.prepare(
                DataLoader(Stream(6 * step) if is_stream else samples, step if split else 2)
            )
            rest = whole
            for count in (0, 1, 2):
                rest = accelerator.skip_first_batches(rest, count)
            assert gathered(accelerator, rest) == samples[3 * step :], (dispatch, split, is_stream)
            assert is_stream or len(rest) == 3
            assert gathered(accelerator, whole) == samples


def check_a_batch_sampler_keeps_the_epoch_that_the_script_set():
    def program():
        batches = RotatingBatches()
        loader, orders = start().prepare(DataLoader(SAMPLES, batch_sampler=batches)), []
        for epoch in (5, 6):
            batches.set_epoch(epoch)
            orders.append(samples_of(loader))
        return orders

    assert_unchanged(program, "batch-sampler-epoch")


def check_a_batch_that_is_taken_alone_is_still_cut_to_its_samples():
    def program():
        accelerator = start()
        first = next(iter(accelerator.prepare(DataLoader(range(3), batch_size=2))))
        return accelerator.gather_for_metrics(first).tolist()

    assert assert_unchanged(program, 4248) == [0, 1, 2]


def check_an_old_iterator_that_is_dropped_does_not_end_a_later_pass():
    with fixes(4248):
        accelerator = start()
        outer, inner = accelerator.prepare(DataLoader(range(2)), DataLoader(range(5)))
        for _ in outer:
            old, got = iter(inner), []
            next(old)
            for batch in inner:
                old.close()
                got += accelerator.gather_for_metrics(batch).tolist()
            assert got == list(range(5)), got
