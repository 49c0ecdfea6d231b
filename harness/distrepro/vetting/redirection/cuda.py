"""Answers for `torch.cuda`. The user's code hears of a GPU for each rank, and libraries hear the truth."""

import collections
import contextlib
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.on_ranks.callers import is_called_by_user
from distrepro.vetting.on_ranks.state import RankState

_MEMORY = 80 * 2**30
_OTHER_STREAM = 0x5DEECE66D  # with one seed, a GPU and the CPU draw different numbers
_DO_NOTHING = (
    *("synchronize", "empty_cache", "ipc_collect", "init", "set_per_process_memory_fraction", "set_stream"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"),
    "reset_accumulated_memory_stats",
)
_ARE_ZERO = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    *("memory_cached", "max_memory_cached", "utilization", "memory_usage"),
)
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")

generator = torch.Generator()  # the GPU's


class _Event:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return (end._time - self._time) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


class _Stream(_Event):
    wait_stream = wait_event = _Event.wait

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


class _NoScope(contextlib.ContextDecorator, _Stream):
    pass


def install(state: RankState) -> None:
    current = [0]

    def choose(device: Any) -> None:
        current[0] = device if isinstance(device, int) else torch.device(device).index or 0

    count = state.plan.ranks
    properties = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1)
    for module in (torch.cuda, torch.accelerator):
        _claim(module, is_available=True, device_count=count)
        _claim(module, **dict.fromkeys(_DO_NOTHING), **dict.fromkeys(_ARE_ZERO, 0))
        _claim(module, memory_stats=collections.defaultdict(int), memory_summary="")
        _claim(module, current_stream=_Stream(), default_stream=_Stream())
        for name in ("current_device", "current_device_index", "current_device_idx"):
            _answer(module, name, lambda: current[0])
    _claim(torch.cuda, is_bf16_supported=True, is_initialized=True, mem_get_info=(_MEMORY, _MEMORY))
    _claim(torch.cuda, get_device_name="CPU", get_device_capability=(8, 0), get_device_properties=properties)
    _claim(torch.cuda.nccl, version=(2, 27, 0))
    _claim(torch.accelerator, current_accelerator=torch.device("cuda"))
    _claim(torch.backends.cudnn, is_available=True)
    _claim(torch.distributed, is_nccl_available=True)
    # No library gets a use from these without a GPU, and some call them with the user's device.
    torch.cuda.set_device = torch.accelerator.set_device_index = torch.accelerator.set_device_idx = choose
    torch.cuda.Event, torch.cuda.Stream = _Event, _Stream
    if not hasattr(torch.cpu.Stream, "record_event"):  # FSDP2 needs it, and early releases lack it
        torch.cpu.Event, torch.cpu.Stream, torch.cpu.current_stream = _Event, _Stream, _Stream
    torch.cuda.stream = torch.cuda.device = torch.cuda.nvtx.range = _NoScope
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = torch.cuda.nvtx.mark = lambda *_: None
    for name in _TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    _keep_random_state()


def _keep_random_state() -> None:
    def seed(number: int) -> None:
        generator.manual_seed(int(number) ^ _OTHER_STREAM)

    torch.cuda.manual_seed = torch.cuda.manual_seed_all = seed
    torch.cuda.get_rng_state = lambda device="cuda": generator.get_state()
    torch.cuda.set_rng_state = lambda new_state, device="cuda": generator.set_state(new_state)
    torch.cuda.get_rng_state_all = lambda: [generator.get_state()]
    torch.cuda.set_rng_state_all = lambda new_states: [*map(generator.set_state, new_states)]
    torch.cuda.initial_seed = lambda: generator.initial_seed() ^ _OTHER_STREAM


def _claim(module: Any, **values: Any) -> None:
    for name, value in values.items():
        _answer(module, name, lambda value=value: value)  # type: ignore[misc]


def _answer(module: Any, name: str, value: Callable[[], Any]) -> None:
    def answer(truth: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return value() if is_called_by_user() else truth(*arguments, **keywords)

    if hasattr(module, name):
        wrap(module, name, answer)
