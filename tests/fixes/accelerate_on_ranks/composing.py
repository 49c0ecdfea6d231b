"""All the accelerate fixes together."""

import sys
from pathlib import Path

import torch
from common import error_of, start
from resuming import Job, assert_ranks_keep_their_state, assert_resumes, shared_folder

import distrepro_fixes
from distrepro_repros.accelerate import (
    accelerate_3280,
    accelerate_3556,
    accelerate_4235,
    accelerate_4245,
    accelerate_4248,
    accelerate_4359,
    accelerate_batch_sampler_epoch,
    accelerate_dispatch_dataset_state,
    accelerate_dispatch_skip_first_batches,
    accelerate_partial_sampler_metrics,
    accelerate_skip_twice_iterable,
    accelerate_split_dispatch_resume,
)

CPU = torch.device("cpu")


def callables_of_accelerate():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "accelerate"]
    classes = {item for module in modules for item in vars(module).values() if isinstance(item, type)}
    return {
        (owner, name): value
        for owner in (*modules, *classes)
        for name, value in vars(owner).items()
        if callable(value) or isinstance(value, property)
    }


def assert_fixed(case_id):
    world_size = torch.distributed.get_world_size()
    match case_id.removeprefix("accelerate-"):
        case "3280":
            with shared_folder() as folder:
                get_logger = sys.modules["accelerate.logging"].get_logger
                accelerate_3280.trigger(world_size, CPU, get_logger, Path(folder))
        case "3556":
            accelerate_3556.trigger(CPU)
        case "4235":
            accelerate_4235.trigger(CPU, world_size)
        case "4245":
            accelerate_4245.trigger(CPU)
        case "4248":
            accelerate_4248.trigger(CPU, dispatch_batches=False)
        case "batch-sampler-epoch":
            accelerate_batch_sampler_epoch.trigger(CPU)
        case "dispatch-skip-first-batches":
            accelerate_dispatch_skip_first_batches.trigger(CPU)
        case "skip-twice-iterable":
            accelerate_skip_twice_iterable.trigger(CPU, dispatch_batches=False)
        case "4359":
            accelerate_4359.trigger(CPU, split_batches=False)
        case "3996":
            assert_resumes(Job(seedable=True), 1, 2)
        case "4195":  # at an epoch's end, where accelerate-3952 does no harm
            assert_resumes(Job(stateful=True), 0, 4, through_state_dict=True)
        case "3952":  # unshuffled, where accelerate-4195 does no harm
            assert_resumes(Job(stateful=True, shuffle=False), 0, 2, through_state_dict=True)
        case "4165":
            assert_ranks_keep_their_state()
        case "dispatch-dataset-state":
            accelerate_dispatch_dataset_state.trigger(CPU)
        case "partial-sampler-metrics":
            accelerate_partial_sampler_metrics.trigger(CPU)
        case "split-dispatch-resume":
            accelerate_split_dispatch_resume.trigger(CPU)
        case _:
            raise AssertionError(f"{case_id} has no check here")


def check_fixes_stack_and_come_off(applying, undoing):
    start()
    before = callables_of_accelerate()
    handles = [distrepro_fixes.apply(f"accelerate-{name}") for name in applying]
    for count, index in enumerate(undoing):
        if count in (0, len(undoing) // 2, 2 * len(undoing) // 3):
            for case_id in sorted({held for handle in handles for held in handle.case_ids}):
                assert_fixed(case_id)
        handles[index].undo()
    after = callables_of_accelerate()
    changed = [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)]
    assert not changed, f"still patched: {changed}"
    assert "gathered" in error_of(AssertionError, assert_fixed, "accelerate-4359")
