"""`DistributedTest` and `DistributedFixture`, from DeepSpeed's tests/unit/common.py or a copy of it."""

import contextlib
import functools
import multiprocessing
import pickle
import queue
import tempfile
import time
import types
from pathlib import Path
from typing import Any

import pytest

from distrepro._pytest.adoption import rank_program
from distrepro._pytest.adoption.adopter import Adopter
from distrepro._pytest.adoption.launch import Launch, LaunchSpec

_LAUNCHERS = ("_launch_daemonic_procs", "_launch_non_daemonic_procs")


def install(adopter: Adopter, module: Any) -> None:
    harness = getattr(module, "__dict__", {}).get("DistributedExec")
    if not (isinstance(harness, type) and harness.__module__ == module.__name__):
        return
    if not all(name in vars(harness) for name in (*_LAUNCHERS, "_launch_with_file_store")):
        _leave_alone(adopter, harness)
        return
    for name in _LAUNCHERS:
        adopter.patch(harness, name, _launcher(adopter, module, vars(harness)[name], name == _LAUNCHERS[0]))

    def sleep(seconds: float) -> None:
        """Its pause after each launch is for the processes to go, and ours have."""
        if not (adopter.test and adopter.test.is_adopted and not adopter.test.own_way):
            time.sleep(seconds)

    adopter.patch(module, "time", types.SimpleNamespace(**{**vars(time), "sleep": sleep}))


def _leave_alone(adopter: Adopter, harness: Any) -> None:
    launch = harness._launch_procs

    def launch_procs(*arguments: Any, **keywords: Any) -> None:
        adopter.leave_alone("its DistributedTest is of a version that is not known")
        launch(*arguments, **keywords)

    adopter.patch(harness, "_launch_procs", launch_procs)


def _launcher(adopter: Adopter, module: Any, own_way: Any, is_pool: bool) -> Any:
    def launch_ranks(test: Any, size: int, init_method: str) -> None:
        if test.reuse_dist_env and not is_pool:
            own_way(test, size, init_method)  # which refuses
        kind: Any = multiprocessing.get_context("forkserver" if is_pool else "spawn")
        with tempfile.TemporaryDirectory(prefix="distrepro-") as folder:
            results = [Path(folder, str(rank)) for rank in range(size)]

            def begin() -> None:
                port = module.get_master_port()
                for rank, result in enumerate(results):
                    arguments = (test, (rank, size, port, init_method), is_pool, result)
                    kind.Process(target=_run_rank, args=arguments, daemon=is_pool).start()

            spec = LaunchSpec(size, ["torch", module.__name__], test.exec_timeout)
            if launch := adopter.start(spec, begin, functools.partial(own_way, test, size, init_method)):
                with launch.judged():
                    launch.wait(lambda: launch.supervision.transcript.faulty)
                    launch.supervision.wind_down()
                    launch.supervision.close()
                    _judge(launch, results, is_pool)

    return launch_ranks


def _judge(launch: Launch, results: list[Path], is_pool: bool) -> None:
    said = [_read(result) for result in results]
    for rank in launch.culprits() or launch.supervision.transcript.faulty:
        if is_pool and isinstance(error := said[rank], Exception):
            raise error
        pytest.fail(f"worker {rank} failed", pytrace=False)
    if None in said:
        pytest.fail(f"worker {said.index(None)} exited before the end of the test", pytrace=False)
    if any(said):
        if is_pool and len(set(said)) > 1:
            raise AssertionError(f"the workers did not all skip for one reason: {said}")
        pytest.skip(next(filter(None, said)))


def _read(result: Path) -> Any:
    """The reason for a skip, "" for a pass, or an exception. None where the rank left none of them."""
    with contextlib.suppress(Exception):
        return pickle.loads(result.read_bytes())
    return None


def _run_rank(test: Any, arguments: tuple[Any, ...], is_pool: bool, result: Path) -> None:
    skips: queue.SimpleQueue[str] = queue.SimpleQueue()
    with rank_program.this_rank.test(waits=is_pool):
        try:
            reason = test._dist_run(*arguments, *([] if is_pool else [skips]))
        except Exception as error:
            with contextlib.suppress(Exception):  # it is reported all the same, without its type
                result.write_bytes(pickle.dumps(error))
            raise
        if not is_pool:
            reason = "" if skips.empty() else skips.get() or "skipped"
        if reason:
            rank_program.this_rank.skip()
        result.write_bytes(pickle.dumps(reason))
    if is_pool:
        test._dist_destroy()
