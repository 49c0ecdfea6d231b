"""Gives a script what its launcher would, and hides the cluster that the user may be on."""

import argparse
import os
from typing import Any

from distrepro.ranks.rendezvous import LOOPBACK
from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.on_ranks.state import RankState

_OF_CLUSTERS = ("SLURM_", "OMPI_", "PMI_", "PMIX_", "MV2_", "LSB_", "JSM_")


def as_if_launched(state: RankState, starts_own_ranks: bool) -> None:
    hidden = [name for name in os.environ if name.startswith(_OF_CLUSTERS)]
    if starts_own_ranks:
        own = state.process.config.variables
        hidden += [name for name in own if not name.startswith("MASTER_") and not name.endswith("_IFNAME")]
    else:
        wrap(argparse.ArgumentParser, "parse_known_args", _with_local_rank)
    for name in hidden:
        del os.environ[name]
    if state.plan.as_slurm_task:
        os.environ.update(
            _of_slurm(state.rank, 1 if starts_own_ranks else state.plan.ranks, state.plan.ranks)
        )


def _of_slurm(task: int, tasks: int, gpus: int) -> dict[str, str]:
    """For a job on one machine."""
    values = {
        "PROCID LOCALID": task,
        "NTASKS NPROCS NTASKS_PER_NODE TASKS_PER_NODE": tasks,
        "GPUS_ON_NODE GPUS_PER_NODE": gpus,
        "NODEID": 0,
        "NNODES JOB_NUM_NODES JOB_ID JOBID CPUS_PER_TASK": 1,
        "NODELIST JOB_NODELIST STEP_NODELIST": LOOPBACK,
    }
    return {f"SLURM_{name}": str(value) for names, value in values.items() for name in names.split()}


def _with_local_rank(parse: Any, parser: argparse.ArgumentParser, /, *arguments: Any, **keywords: Any) -> Any:
    """DeepSpeed's launcher and `torch.distributed.launch` pass this option."""
    for action in parser._actions:
        if action.dest == "local_rank" and action.option_strings and "LOCAL_RANK" in os.environ:
            action.default, action.required = os.environ["LOCAL_RANK"], False  # argparse converts a text
    return parse(parser, *arguments, **keywords)
