"""Whether forked ranks would behave as fresh interpreters do."""

import os
import random
import signal
import sys
import threading
import warnings
from typing import Any

from distrepro.ranks.worker.import_hooks import when_imported

_RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"})
# What these read at import decides only which rank logs, or is read again when it matters.
_HARMLESS_READERS = ("distrepro.", "torch.", "torchmetrics.utilities.prints.")

_reads: list[str] = []
_seeded: dict[str, Any] = {}


def watch_imports() -> None:
    """From here on, note where code reads its rank or seeds a generator."""

    class WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            if name in _RANK_VARIABLES and (reader := _reader()):
                _reads.append(f"{reader} reads {name} at import")
            return super().__getitem__(name)

    def seed(*arguments: Any, **keywords: Any) -> None:
        _seeded["random"] = None
        unwatched_seed(*arguments, **keywords)

    os.environ.__class__ = WatchedEnvironment
    unwatched_seed = random.seed
    random.seed = seed
    when_imported("torch", lambda torch: _seeded.update(torch=torch.initial_seed()))


def _reader() -> str | None:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    if f"{frame.f_globals.get('__name__')}.".startswith(_HARMLESS_READERS):
        return None
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def problem() -> str | None:
    """Why forking is unsafe now. Native threads alone are no reason: most libraries' survive a fork."""
    if "random" in _seeded:
        _seeded["random"] = random.getstate()
    if _reads:
        return _reads[0]
    if threads := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        return f"an import started the thread {threads[0]!r}"
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return "an import started a JAX backend"
    torch = sys.modules.get("torch")
    if not torch or not hasattr(torch, "cuda"):
        return None
    if torch.cuda.is_initialized():
        return "an import started CUDA"
    if torch.get_num_threads() > 1 and not _parallel_operation_survives_fork(torch):
        return "an import ran a multi-threaded torch operation"
    return None


def _parallel_operation_survives_fork(torch: Any) -> bool:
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


def after_fork() -> None:
    """Unseeded generators differ between fresh interpreters, and seeded ones do not. Keep both so.

    Ranks that shared an accidental seed would hide a missing broadcast of the initial weights.
    """
    if _seeded.get("random"):
        random.setstate(_seeded["random"])
    torch = sys.modules.get("torch")
    if torch and torch.initial_seed() == _seeded.get("torch"):
        torch.default_generator.seed()
    numpy_random = sys.modules.get("numpy.random")
    # `numpy.random.seed` drops the generator's seed sequence.
    if numpy_random and getattr(numpy_random.mtrand._rand._bit_generator, "_seed_seq", None):
        numpy_random.seed()
