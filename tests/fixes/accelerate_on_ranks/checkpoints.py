"""A stateful loader's state, through torch.distributed.checkpoint and through torch.save."""

import itertools
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from resuming import STEPS, Job, fixes, shared_folder, train

ALL = (3952, 3996, 4165, 4195)


def save_distributed(loader, folder):
    dcp.save({f"loader{torch.distributed.get_rank()}": loader}, checkpoint_id=folder)


def load_distributed(loader, folder):
    dcp.load({f"loader{torch.distributed.get_rank()}": loader}, checkpoint_id=folder)


def save_plain(loader, folder):
    torch.save(loader.state_dict(), Path(folder, str(torch.distributed.get_rank())))


def load_plain(loader, folder):
    loader.load_state_dict(torch.load(Path(folder, str(torch.distributed.get_rank()))))


def assert_resumes(job, save, load, saved_with, loaded_with, epoch):
    with shared_folder() as folder:
        with fixes(*saved_with):
            accelerator, loader = job.start(seed=1)
            expected = train(accelerator, [loader] * (epoch + 1), (epoch, 2), lambda: save(loader, folder))
        with fixes(*loaded_with):
            accelerator, loader = job.start(seed=1)
            load(loader, folder)
            resumed = train(accelerator, [loader], None, None)
    what = f"{load.__name__} with {loaded_with} of a state saved with {saved_with}"
    assert resumed == expected, f"{what} gave {resumed}, expected {expected}"


def check_states_load_either_way(options):
    for save, load in ((save_distributed, load_distributed), (save_plain, load_plain)):
        for saved_with, loaded_with in ((ALL, ()), ((), ALL)):
            assert_resumes(
                Job(stateful=True, shuffle=False, **options), save, load, saved_with, loaded_with, 0
            )
        assert_resumes(Job(stateful=True, **options), save, load, ALL, ALL, epoch=1)


def check_any_ranks_state_does_for_all(steps):
    """Where ranks save under one name, all get the state of whichever rank wrote it."""
    rank, job = torch.distributed.get_rank(), Job(stateful=True)
    with fixes(4195):
        accelerator, loader = job.start(seed=rank)
        batches = iter(loader)
        list(itertools.islice(batches, steps))
        states = [loader.state_dict()]
        torch.distributed.broadcast_object_list(states, src=1)
        expected = train(accelerator, [batches], None, None)
        accelerator, loader = job.start(seed=rank)
        loader.load_state_dict(states[0])
        resumed = train(accelerator, [loader], None, None)
    assert len(expected) == 2 * (STEPS - steps) * accelerator.num_processes
    assert resumed == expected, f"resumed with {resumed}, expected {expected}"
