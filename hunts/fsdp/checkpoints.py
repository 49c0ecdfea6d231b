"""Takes a job through a checkpoint of torch.distributed.checkpoint."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils
from torch.distributed.checkpoint import state_dict as state_dicts

from distrepro.hunting.example import Complaint, Example
from distrepro.invariants.training.models import whole
from distrepro_hunts.fsdp.jobs import Job, omits_frozen, resumed_strategy

KEY = "job_1"  # failures are grouped without the words that have a digit, and so without the name of a weight
STRAY_STEP = 10  # its data is in no step of the run


class State:
    """A job's model and optimizer, in the form that `dcp.save` and `dcp.load` take for a `Stateful`."""

    def __init__(self, example: Example, job: Job, form: str) -> None:
        self._job = job
        self._options = state_dicts.StateDictOptions(
            full_state_dict=form != "sharded",
            cpu_offload=form == "rank0" or (form == "sharded" and example["cpu_offload"]),
            broadcast_from_rank0=form == "rank0",
            ignore_frozen_params=omits_frozen(example),
            flatten_optimizer_state_dict=example["flatten_optimizer_state_dict"],
        )
        # Only the model may lack keys, so it needs a call of its own.
        self._separately = omits_frozen(example) or example["separate_calls"]

    def state_dict(self) -> dict[str, Any]:
        model, optimizer, options = self._job.model, self._job.optimizer, self._options
        if not self._separately:
            weights, moments = state_dicts.get_state_dict(model, optimizer, options=options)
        else:
            weights = state_dicts.get_model_state_dict(model, options=options)
            moments = state_dicts.get_optimizer_state_dict(model, optimizer, options=options)
        return {"model": weights, "optimizer": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optimizer, options = self._job.model, self._job.optimizer, self._options
        weights, moments = state["model"], state["optimizer"]
        if not self._separately:
            state_dicts.set_state_dict(
                model, optimizer, model_state_dict=weights, optim_state_dict=moments, options=options
            )
        else:
            lenient = replace(options, strict=not options.ignore_frozen_params)
            state_dicts.set_model_state_dict(model, weights, options=lenient)
            state_dicts.set_optimizer_state_dict(model, optimizer, moments, options=options)


def resumed(example: Example, job: Job) -> Job:
    """The job that goes on from `job`'s checkpoint."""
    form = example["state_dict"]
    with _naming_the_cause():
        _save(example, job, form)
        saved = {name for name, state in _optimizer_state(job).items() if not _is_all_zeros(state)}
        if example["convert"]:
            form = _convert(example, form)
        if example["resume"] != "rollback":
            split = example["resize"] == "fewer_ranks"
            job = Job(example, resumed_strategy(example), split=split, blank=True)
        if example["resume"] != "fresh":
            _take_stray_step(job)
        _load(example, job, form)
    # The steps that follow show whether the values are right, but they need not use every parameter.
    lost = saved - {name for name, state in _optimizer_state(job).items() if state}
    assert not lost, Complaint("a checkpoint loses optimizer state", f"that of {min(lost)}")
    return job


def _optimizer_state(job: Job) -> dict[str, dict[str, Any]]:
    return {name: job.optimizer.state.get(weight, {}) for name, weight in job.parameters.items()}


def _is_all_zeros(state: dict[str, Any]) -> bool:
    """To lose such a state changes nothing."""
    return not any(whole(each).any() for each in state.values() if torch.is_tensor(each))


def _save(example: Example, job: Job, form: str) -> None:
    state = State(example, job, form)
    if form != "sharded":
        gathered = state.state_dict()
        if example.rank == 0:
            torch.save({KEY: gathered}, example.folder / "file")
    else:
        # Of a split world's two jobs, only the first one's checkpoint is loaded.
        is_first = 0 in dist.get_process_group_ranks(job.group)
        _save_shards(example, job, state, example.folder / ("shards" if is_first else "spare"))
    dist.barrier()


def _save_shards(example: Example, job: Job, state: State, path: Any) -> None:
    kind = example["writer"]
    for _ in range(2 if kind == "cached_plan" else 1):
        contents = {KEY: state if example["stateful"] else state.state_dict()}
        writer = dcp.FileSystemWriter(
            path,
            single_file_per_rank=kind != "file_per_tensor",
            sync_files=False,
            thread_count=2 if kind == "two_threads" else 1,
        )
        planning = {"lowest_rank": "dedup_save_to_lowest_rank", "cached_plan": "enable_plan_caching"}
        planner = dcp.DefaultSavePlanner(**{planning[kind]: True} if kind in planning else {})
        if not example["async_save"]:
            dcp.save(contents, storage_writer=writer, planner=planner, process_group=job.group)
        else:
            _save_while_training(job, contents, writer, planner)


def _save_while_training(job: Job, contents: dict[str, Any], writer: Any, planner: Any) -> None:
    """The weights change while they are written, and are then put back."""
    saving = dcp.async_save(contents, storage_writer=writer, planner=planner, process_group=job.group)
    shards = [getattr(weight, "_local_tensor", weight).detach() for weight in job.parameters.values()]
    for shard in shards:
        shard.neg_()
    saving.result()
    for shard in shards:
        shard.neg_()


def _convert(example: Example, form: str) -> str:
    """Returns the form to load."""
    if example.rank == 0 and form == "sharded":
        format_utils.dcp_to_torch_save(example.folder / "shards", example.folder / "file")
    elif example.rank == 0:
        format_utils.torch_save_to_dcp(example.folder / "file", example.folder / "shards")
    dist.barrier()
    return "full" if form == "sharded" else "sharded"


def _load(example: Example, job: Job, form: str) -> None:
    state, path = State(example, job, form), example.folder / "shards"
    if form == "rank0" and example.rank:
        state.load_state_dict({"model": {}, "optimizer": {}})
    elif form != "sharded":
        state.load_state_dict(torch.load(example.folder / "file", weights_only=False)[KEY])
    elif example["stateful"]:
        dcp.load({KEY: state}, checkpoint_id=path, process_group=job.group)
    else:
        contents = {KEY: state.state_dict()}
        dcp.load(contents, checkpoint_id=path, process_group=job.group)
        state.load_state_dict(contents[KEY])


def _take_stray_step(job: Job) -> None:
    for _ in job.micro_batches(STRAY_STEP):
        pass
    job.update()
    if job.example["evaluate"]:
        job.evaluate(job.batches(STRAY_STEP, job.data_rank)[0])


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    """Every failure of a save or a load has the same type and place. The error inside tells them apart."""
    try:
        yield
    except dcp.CheckpointException as error:
        inner = error.failures[min(error.failures)][0]
        raise RuntimeError(f"CheckpointException: {inner!r}").with_traceback(error.__traceback__) from inner
