"""accelerate-3952, 3996, 4165 and 4195. A restart here is a new `Accelerator` under another global seed."""

import itertools
import logging.handlers
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from common import start
from torch.utils.data import DataLoader

import distrepro_fixes
from distrepro_repros._accelerate import samples_of
from distrepro_repros.accelerate.accelerate_4165 import Counting

STEPS, EPOCHS = 4, 3


@dataclass
class Job:
    stateful: bool = False
    shuffle: bool = True
    seedable: bool = False
    own_generator: bool = False
    dispatch: bool = False
    workers: int = 0
    persistent: bool = False

    def start(self, seed):
        torch.manual_seed(seed)
        options = {"use_stateful_dataloader": True} if self.stateful else {}
        accelerator = start(use_seedable_sampler=self.seedable, dispatch_batches=self.dispatch, **options)
        loader = DataLoader(
            range(2 * STEPS * accelerator.num_processes),
            batch_size=2,
            shuffle=self.shuffle,
            generator=torch.Generator().manual_seed(seed) if self.own_generator else None,
            num_workers=self.workers,
            persistent_workers=self.persistent,
        )
        return accelerator, accelerator.prepare(loader)


def train(accelerator, epochs, stop, save):
    """Runs each loader of `epochs`, calls `save` at (epoch, step) `stop`, and returns what came after.

    The step after an epoch's last is the moment after its loop.
    """
    seen = []
    for epoch, loader in enumerate(epochs):
        for step, batch in enumerate(itertools.chain(loader, [None]), 1):
            if batch is not None:
                seen += accelerator.gather(batch).tolist()
                torch.rand(3)  # as dropout would
            if (epoch, step) == stop:
                save()
                seen.clear()
    return seen


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        torch.distributed.broadcast_object_list(folders)
        yield folders[0]
        torch.distributed.barrier()


@contextmanager
def fixes(*numbers):
    with ExitStack() as stack:
        for number in numbers:
            stack.enter_context(distrepro_fixes.apply(f"accelerate-{number}"))
        yield


def assert_resumes(job, epoch, step, through_state_dict=False):
    with shared_folder() as folder:
        accelerator, loader = job.start(seed=1)
        states = []

        def save():
            states.append(loader.state_dict() if through_state_dict else accelerator.save_state(folder))
            states.append(torch.get_rng_state())

        expected = train(accelerator, [loader] * EPOCHS, (epoch, step), save)
        accelerator.wait_for_everyone()
        accelerator, loader = job.start(seed=2)
        if through_state_dict:
            loader.load_state_dict(states[0])
            torch.set_rng_state(
                states[1]
            )  # where later shuffles come from, for a sampler without a generator
        else:
            accelerator.load_state(folder)
        epochs = [loader] * (EPOCHS - epoch - 1)
        if step < STEPS:
            epochs.insert(0, loader if job.stateful else skip(accelerator, loader, step, job))
        resumed = train(accelerator, epochs, None, None)
    assert resumed == expected, f"{job} after {epoch, step} gave {resumed}, expected {expected}"


def skip(accelerator, loader, steps, job):
    # For a dispatching loader accelerate counts the batches of all ranks.
    return accelerator.skip_first_batches(loader, steps * (accelerator.num_processes if job.dispatch else 1))


def check_resumes(fixed, job, epoch, step, through_state_dict=False):
    with fixes(*fixed):
        assert_resumes(Job(**job), epoch, step, through_state_dict)


def check_a_resumed_epoch_can_be_saved_again():
    job = Job()
    with fixes(3996), shared_folder() as folder:
        accelerator, loader = job.start(seed=1)
        expected = train(accelerator, [loader] * 3, (1, 1), lambda: accelerator.save_state(folder))
        for seed, done in ((2, 1), (3, 2)):
            accelerator.wait_for_everyone()
            accelerator, loader = job.start(seed)
            accelerator.load_state(folder)
            accelerator.wait_for_everyone()
            epochs = [accelerator.skip_first_batches(loader, done), loader]
            resumed = train(accelerator, epochs, (0, 1), lambda own=accelerator: own.save_state(folder))
            assert resumed == expected[2 * done * accelerator.num_processes :], f"restart {done}: {resumed}"


def check_an_order_saved_as_tensors_loads():
    """The form that distrepro 0.1.0 wrote, for a sampler that has no generator when the job restarts."""
    generator = torch.Generator().manual_seed(7)
    order = {"generator": generator.get_state(), "workers_alive": False, "iteration": 3}
    state = Job(stateful=True).start(seed=1)[1].state_dict()
    with fixes(4195):
        _, loader = Job(stateful=True).start(seed=1)
        loader.load_state_dict({**state, "distrepro_order": order})
        loader.load_state_dict(loader.state_dict())
        assert samples_of(loader) == torch.randperm(2 * STEPS, generator=generator).tolist()
    assert loader.iteration == 4


def start_counting():
    accelerator = start(use_stateful_dataloader=True)
    return accelerator, accelerator.prepare(DataLoader(Counting(24, 1000 * accelerator.process_index)))


def save_counting(folder):
    accelerator, loader = start_counting()
    samples_of(itertools.islice(loader, 4))
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()


def first_after_loading(folder):
    accelerator, loader = start_counting()
    accelerator.load_state(folder)
    return samples_of(loader)[0]


def assert_ranks_keep_their_state():
    with shared_folder() as folder:
        save_counting(folder)
        assert first_after_loading(folder) == 1000 * torch.distributed.get_rank() + 5


def check_checkpoints_load_with_and_without_the_fixes():
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("distrepro_fixes").addHandler(log)
    with shared_folder() as folder:
        with fixes(3996, 4165, 4195):
            save_counting(folder)
            assert first_after_loading(folder) == 1000 * torch.distributed.get_rank() + 5
        assert first_after_loading(folder) % 1000 == 5, "without the fixes, all ranks get one rank's state"
    assert not log.buffer, log.buffer
    with shared_folder() as folder:
        with fixes(3996, 4165, 4195):
            save_counting(folder)  # what only the fixes write stays behind, and must not be read
        save_counting(folder)
        with fixes(3996, 4165, 4195):
            assert first_after_loading(folder) % 1000 == 5
    warned = " ".join(record.getMessage() for record in log.buffer)
    assert "another rank's state" in warned, warned
    assert "call set_epoch" in warned, warned
