"""Notes which environment variables are read, and by whom. Unless told otherwise, only torchrun's."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

OF_ONE_WORLD = frozenset({"MASTER_PORT", "TORCHELASTIC_RUN_ID"})  # the next world's are others
_WATCHED = OF_ONE_WORLD | {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    "MASTER_ADDR",
}
_HARMLESS_READERS = (
    "distrepro.",
    "torchmetrics.utilities.prints.",  # it asks only whether this is rank 0
    # These go through all variables to find their own, or to start a program.
    *("ctypes.", "fsspec.config.", "hypothesis.", "networkx.", "platform.", "tqdm.", "urllib."),
)
_GO_BETWEENS = ("os", "collections.abc", "_collections_abc", "copy", __name__)
# Read as a library or the interpreter loads, where Python cannot see it.
_READ_BY_NATIVE_CODE = (
    *("ATEN_*", "C10_*", "CUDA_*", "DNNL_*", "GLOG_*", "GOMP_*", "HIP_*", "KINETO_*", "KMP_*", "MKL_*"),
    *("NCCL_*", "OMP_*", "ONEDNN_*", "OPENBLAS_*", "PYTORCH_*", "ROCR_*", "TORCH_*"),
    *("LANG", "LC_*", "LD_*", "MALLOC_*", "PYTHON*", "TZ"),
)

readers: dict[str, str] = {}  # by variable, or prefix and "*", the first module that read it


class _Watched(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        if name in _WATCHED:
            _note(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        for name in _WATCHED:  # a copy tells that a variable is not set, without reading it
            if os.fsencode(name) not in os.environb:
                _note(name)
        return super().__iter__()


class _AllWatched(os._Environ):  # type: ignore[type-arg]
    def __getitem__(self, name: str) -> Any:
        _note(name)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        _note(name)  # an import's value wins over the one that its process started with
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[str]:
        _note("*")
        return super().__iter__()


def watch() -> None:
    if type(os.environ) is os._Environ:
        os.environ.__class__ = _Watched


def watch_everything() -> None:
    readers.update(dict.fromkeys(_READ_BY_NATIVE_CODE, "native code"))
    os.environ.__class__ = _AllWatched


def stop_watching() -> None:
    if type(os.environ) in (_Watched, _AllWatched):
        os.environ.__class__ = os._Environ


def is_among(name: str, read: Mapping[str, str]) -> bool:
    return name in read or any(f"{name[:length]}*" in read for length in range(len(name) + 1))


def change(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _note(name: str) -> None:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    if not f"{frame.f_globals.get('__name__')}.".startswith(_HARMLESS_READERS):
        readers.setdefault(name, f"{frame.f_globals.get('__name__')} (line {frame.f_lineno})")
