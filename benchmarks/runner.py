"""The cost of a test that does one all-reduce."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.measuring import TORCHRUN, WORKLOADS, Timing, median, show, show_target, time_tests, timed

ROUNDS = 3
PAIRS_BY_TESTS = {1: 5, 200: 5, 2000: 15}  # the closer the two are, the more it takes to tell


def beside_other_tools(folder: Path) -> None:
    runs: dict[str, Callable[[], Timing]] = {
        "MultiProcessTestCase": lambda: time_tests(folder, "multi_process_test_case", 3),
        "MultiProcContinuousTest": lambda: time_tests(folder, "multi_proc_continuous_test", 200),
        "fresh ranks": lambda: time_tests(folder, "distrepro_ranks", 200),
    }
    # Round by round, so that a slow minute on the machine falls on all of them.
    rounds = [{name: run() for name, run in runs.items()} for _ in range(ROUNDS)]
    found = {name: median([each[name] for each in rounds]) for name in runs}
    for name, timing in found.items():
        _show_timing(name, timing)
    show("floor: fork, gloo start, all-reduce", f"{_floor(folder, 2, 100) * 1000:.1f} ms")
    ratio = found["MultiProcessTestCase"].each_further / found["fresh ranks"].each_further
    show_target("fresh ranks against MultiProcessTestCase", f"{ratio:.0f}x cheaper", "100x", ratio >= 100)


def shared_beside_torchrun(folder: Path) -> None:
    runs: dict[str, Callable[[int], Timing]] = {
        "torchrun -m pytest": lambda count: time_tests(folder, "plain_torchrun", count, TORCHRUN),
        "shared=True": lambda count: time_tests(folder, "distrepro_ranks", count, SHARED="1"),
    }
    for warm_up in runs.values():
        warm_up(1)
    for count, rounds in PAIRS_BY_TESTS.items():
        # Each goes first in every other pair, so that a machine which is slowing down favours neither.
        orders = [sorted(runs, reverse=bool(number % 2)) for number in range(rounds)]
        pairs = [{name: runs[name](count) for name in order} for order in orders]
        for name in runs:
            _show_timing(f"{count:,} under {name}", median([pair[name] for pair in pairs]))
        ratios = [pair["shared=True"].wall / pair["torchrun -m pytest"].wall for pair in pairs]
        ratio = statistics.median(ratios)
        figure = f"{ratio:.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        show_target("wall time over torchrun's", figure, "1.3 or less", ratio <= 1.3)


def over_a_long_run(folder: Path) -> None:
    for label, variables in (("fresh", {}), ("shared", {"SHARED": "1"})):
        short = time_tests(folder, "distrepro_ranks", 200, (), **variables)
        long = time_tests(folder, "distrepro_ranks", 2000, (), USAGE="1", **variables)
        each = f"{short.each_further * 1000:.1f} ms and {long.each_further * 1000:.1f} ms"
        show(
            f"{label}: each of 200 tests, and of 2,000",
            f"{each} ({long.each_further / short.each_further:.2f})",
        )
        for name, (early, late) in long.usage.items():
            show(f"{label}: {name} after test 200 and test 1,990", f"{early:.0f} and {late:.0f}")


def over_world_sizes(folder: Path) -> None:
    count = 120  # at every size, since each rank's zygote tunes itself once, after a dozen tests
    for size in (2, 4, 8, 16):
        ours = time_tests(folder, "distrepro_ranks", count, RANKS=str(size)).each_further
        floor = _floor(folder, size, count)
        show(
            f"{size} ranks: a test, and the floor",
            f"{ours * 1000:.0f} ms and {floor * 1000:.0f} ms ({ours / floor:.2f})",
        )


def _show_timing(name: str, timing: Timing) -> None:
    further = f", {timing.each_further * 1000:.1f} ms each further test" if timing.each_further else ""
    show(name, f"{timing.wall:.2f} s in all{further}")


def _floor(folder: Path, size: int, count: int) -> float:
    output = timed([sys.executable, str(WORKLOADS / "floor.py"), str(size), str(count)], folder)[1]
    return float(output.split()[-1])
