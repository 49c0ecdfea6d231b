"""What a test can see of an interpreter's shutdown, for a forked rank.

A real one takes torch apart, which lasts longer than most tests, and deletes files that other forks need.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.forking import inheritance
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

# Through these, everything would seem to hold everything.
_NOT_HOLDERS = (type, types.ModuleType, types.FunctionType, types.FrameType)
# Calls `__del__` as Python does: at most once, and printing what it raises.
_finalize = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_CallFinalizer", ctypes.pythonapi))

# What the zygote's imports made. Its collector has frozen those objects, so a rank could not find them.
_inherited: list[weakref.ref[Any]] = []
_written_files: list[int] = []


def take_stock() -> None:
    """In a zygote, after each batch of imports."""
    for value in _with_finalizers(gc.get_objects()):
        if type(value).__module__ != "tempfile":
            with contextlib.suppress(TypeError):  # it takes no weak reference
                _inherited.append(weakref.ref(value))
    _written_files[:] = inheritance.open_files(os.O_WRONLY)


def take_over_from_zygote() -> None:
    """In a new fork."""
    # Each rank will flush what an import left in a buffer. At a shared offset, that would be repeated.
    inheritance.reopen_files(_written_files)
    # The temporary files that imports have made belong to every fork, and must outlive this one.
    for finalizer in list(vars(weakref.finalize)["_registry"]):
        finalizer.atexit = False
        if (alive := finalizer.peek()) and isinstance(alive[0], tempfile.TemporaryDirectory):
            atexit.unregister(alive[0].cleanup)


def shut_down(keep: object) -> None:
    """Runs the exit handlers, and then every `__del__`, which closes the files. `keep` stays usable."""
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # a real shutdown would have stopped the daemon threads by now
    for stream in (sys.stdout, sys.stderr):
        with Real.suppress(Exception):
            stream.flush()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    candidates = _with_finalizers([*(reference() for reference in _inherited), *gc.get_objects()])
    spared = [keep, sys.__stdin__, sys.stdout, sys.stderr, *_held_by_daemon_threads()]
    due = {id(value) for value in candidates} - {id(value) for value in _holders_first(spared)}
    # A reader has nothing to flush, and closing one waits for any thread that is reading it.
    due -= {id(value) for value in candidates if _is_reader(value)}
    candidates.sort(key=lambda value: not issubclass(type(value), io.IOBase))  # so that files go last
    for value in _holders_first(candidates):
        if id(value) in due:
            _finalize(value)


def _with_finalizers(values: list[Any]) -> list[Any]:
    kinds = {id(kind): kind for kind in map(type, values)}
    wanted = {key for key, kind in kinds.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    return [value for value in values if id(type(value)) in wanted]


def _is_reader(value: Any) -> bool:
    return type(value.buffer if type(value) is io.TextIOWrapper else value) is io.BufferedReader


def _held_by_daemon_threads() -> list[Any]:
    """Python never frees it."""
    held: list[Any] = []
    frame: Any
    for thread, frame in sys._current_frames().items():
        while frame and thread != threading.get_ident():
            if frame.f_locals is not frame.f_globals:
                held += frame.f_locals.values()
            frame = frame.f_back
    return held


def _holders_first(roots: Iterable[Any]) -> list[Any]:
    """All that the roots hold, in the order of freeing: a gzip writer comes before the file under it.

    Otherwise later roots come first.
    """
    seen: set[int] = set()
    finished: list[Any] = []
    path = [(None, iter(roots))]
    while path:
        for value in path[-1][1]:
            if id(value) not in seen and gc.is_tracked(value) and not issubclass(type(value), _NOT_HOLDERS):
                seen.add(id(value))
                path.append((value, iter(gc.get_referents(value))))
                break
        else:
            finished.append(path.pop()[0])
    return finished[::-1]
