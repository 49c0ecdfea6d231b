"""Each judge reads a recording, and may ask for more runs. None touches a process or a tensor."""

from collections.abc import Sequence

from distrepro.vetting.findings import Judgement
from distrepro.vetting.judges import (
    batches,
    checkpoints,
    evaluation,
    hangs,
    known_bugs,
    replicas,
    schedules,
    shards,
    splits,
)
from distrepro.vetting.judges.gradients import clipping, scale
from distrepro.vetting.recording import Experiments, Recording

# `checkpoints` is first, since it starts the script again among the files that the first run has left.
_JUDGES = (checkpoints, hangs, replicas, batches, splits, shards, clipping, scale, schedules, evaluation)


def judge(run: Recording, again: Experiments, bugs: Sequence[known_bugs.KnownBug]) -> list[Judgement]:
    return [*(each for one in _JUDGES for each in one.judge(run, again)), *known_bugs.judge(run, again, bugs)]
