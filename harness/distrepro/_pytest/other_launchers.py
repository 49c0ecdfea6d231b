"""Recognises tests that start ranks of their own."""

import os
import re
import subprocess
from collections.abc import Callable
from typing import Any

import pytest

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap

_HARNESSES = (
    *("MultiProcessTestCase", "MultiProcContinuousTest", "MultiProcContinousTest", "MultiThreadedTestCase"),
    "DistributedExec",
)
_COMMAND = re.compile(
    r"(?:^|[;&|] *|(?<= -m ))(?:\w+=\S* +)*(?:\S*/)?"
    r"(torchrun|torch\.distributed\.(?:run|launch)|accelerate[ -]launch|deepspeed|mpirun|mpiexec)(?: |$)"
)


def harness_of(item: pytest.Item) -> str | None:
    """The class that starts ranks for this test, or for one of its fixtures."""
    for base in getattr(getattr(item, "cls", None), "__mro__", ()):
        if base.__name__ in _HARNESSES:
            return str(base.__name__)
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    has_one = any(getattr(each[-1].func, "is_dist_fixture", False) is True for each in definitions.values())
    return "DistributedFixture" if has_one else None


def launcher_in(command: Any) -> str | None:
    words = command if isinstance(command, list | tuple) else [command]
    texts = [os.fsdecode(word) for word in words if isinstance(word, str | bytes | os.PathLike)]
    found = _COMMAND.search(" ".join(texts)[:1000])
    return found and found[1]


def watch_commands(seen: Callable[[str], None]) -> Callable[[], None]:
    """`seen` is told the name of each launcher that this process runs, until the result is called."""

    def watched(start: Any, self: Any, /, args: Any, *arguments: Any, **keywords: Any) -> None:
        if launcher := launcher_in(args):
            seen(launcher)
        start(self, args, *arguments, **keywords)

    return wrap(subprocess.Popen, "__init__", watched)


def watch_spawn(seen: Callable[[str], None]) -> None:
    def watched(start: Any, /, *arguments: Any, **keywords: Any) -> None:
        seen("torch.multiprocessing.spawn")
        start(*arguments, **keywords)

    when_imported(
        "torch.multiprocessing.spawn", lambda spawn: wrap(spawn.ProcessContext, "__init__", watched)
    )
