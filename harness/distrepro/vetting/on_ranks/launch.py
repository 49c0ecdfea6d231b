"""Gives a script what its launcher would, and hides the cluster that the user may be on."""

import argparse
import os
from typing import Any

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


def _with_local_rank(parse: Any, parser: argparse.ArgumentParser, /, *arguments: Any, **keywords: Any) -> Any:
    """DeepSpeed's launcher and `torch.distributed.launch` pass this option."""
    for action in parser._actions:
        if action.dest == "local_rank" and action.option_strings and "LOCAL_RANK" in os.environ:
            action.default, action.required = os.environ["LOCAL_RANK"], False  # argparse converts a text
    return parse(parser, *arguments, **keywords)
