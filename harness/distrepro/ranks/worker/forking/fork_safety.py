"""Whether a zygote's imports have done something that a fork does not survive, and which import did."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

from distrepro.ranks.worker import loopback
from distrepro.ranks.worker.forking import inheritance, rank_variables
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap

_importers: dict[object, str] = {}  # by what was started, the module whose import did it
_forbidden: list[str] = []
_is_watching = False
_undo_watches: list[Callable[[], None]] = []


def watch_imports() -> None:
    global _is_watching
    _is_watching = True
    rank_variables.watch()
    inheritance.watch_seeding()
    loopback.keep_stores_local()
    _watch(threading.Thread, "start", lambda result, thread: thread)
    when_imported("jax._src.xla_bridge", lambda bridge: _watch(bridge, "_init_backend", lambda *_: "jax"))
    when_imported(
        "jax._src.distributed", lambda module: _watch(module.State, "initialize", lambda *_: "group")
    )
    when_imported("torch", _watch_torch)


def _watch_torch(torch: Any) -> None:
    _watch(torch, "set_num_threads", lambda *_: "threads")
    _watch(getattr(torch, "cuda", None), "_lazy_init", lambda *_: "cuda")
    # What `cuda.is_available()` calls where it cannot ask NVML, as with MIG devices. It starts the driver.
    _watch(getattr(torch, "_C", None), "_cuda_getDeviceCount", lambda count: count and "driver")
    _watch(sys.modules.get("torch.distributed.distributed_c10d"), "_update_default_pg", lambda *_: "group")


def _watch(owner: Any, name: str, started: Callable[..., object]) -> None:
    """`started(result, *arguments)` names what a call has started."""

    def wrapper(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        _importers.setdefault(started(result, *arguments), _importer())
        return result

    if _is_watching and hasattr(owner, name):
        _undo_watches.append(wrap(owner, name, wrapper))


def _importer() -> str:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame and frame.f_globals.get("__name__")
    return "a plugin or hook" if name in (None, "__main__") else f"{name} (line {frame.f_lineno})"


def stop_watching() -> None:
    global _is_watching
    _is_watching = False
    rank_variables.stop_watching()
    for undo in _undo_watches:
        undo()


def forbid(reason: str) -> None:
    _forbidden.append(reason)


def problem() -> str | None:
    """Why forking is unsafe now. Native threads alone are no reason: most libraries' survive a fork."""
    if _forbidden:
        return _forbidden[0]
    found = _what_was_started()
    return found and f"{_importers.get(found[0], 'an import')} {found[1]}"


def _what_was_started() -> tuple[object, str] | None:
    if "group" in _importers:
        return "group", "started a process group"
    if threads := [thread for thread in threading.enumerate() if thread is not threading.main_thread()]:
        return threads[0], f"started the thread {threads[0].name!r}"
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "jax", "started a JAX backend"
    if "driver" in _importers:
        return "driver", "started CUDA's driver"
    torch = sys.modules.get("torch")
    if not torch or not hasattr(torch, "cuda"):
        return None
    if torch.cuda.is_initialized():
        return "cuda", "started CUDA"
    if torch.get_num_threads() > 1 and not _parallel_operation_survives_fork(torch):
        return "threads", "led to a multi-threaded torch operation"
    return None


def _parallel_operation_survives_fork(torch: Any) -> bool:
    if sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1:
        return True  # it has no pool of threads to lose
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pid = os.fork()
    if not pid:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(2)
        try:
            torch.ones(2**20).exp().sum()
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] == 0
