"""A pytest plugin that notes when each test ends, and what the processes hold."""

import contextlib
import json
import os
import time
from collections import defaultdict
from pathlib import Path

import psutil

COUNT = int(os.environ.get("TESTS", 0))
ends: list[float] = []
usage: dict[str, list[float]] = defaultdict(list)


def pytest_runtest_logfinish() -> None:
    ends.append(time.time())
    if "USAGE" in os.environ and len(ends) in (COUNT // 10, COUNT - 10):
        zygote = psutil.Process().children()[0]
        processes = {"pytest": psutil.Process(), "zygote": zygote}
        if "SHARED" in os.environ:
            processes["rank"] = zygote.children()[0]
        for name, process in processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                usage[f"{name}'s MiB"].append(process.memory_info().rss / 2**20)
                usage[f"{name}'s descriptors"].append(process.num_fds())


def pytest_sessionfinish() -> None:
    if os.environ.get("RANK", "0") == "0":
        Path("stopwatch.json").write_text(json.dumps({"ends": ends, "usage": usage}))
