"""Tells the supervisor of each collective before it starts.

It sits in torch's dispatcher, so it sees the calls of DDP, FSDP and DTensor as well as the test's own.
torch's flight recorder lacks the reduction and the root, and is lost when a mismatch aborts the rank.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.import_hooks import when_imported
from distrepro.ranks.worker.messages import Called

# operator: (its usual name, the argument to show, how much of that must be the same on every rank)
_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors", "shape"),
    "allreduce_coalesced_": ("all_reduce_coalesced", "tensors", "shape"),
    "broadcast_": ("broadcast", "tensors", "shape"),
    "reduce_": ("reduce", "tensors", "shape"),
    "allgather_": ("all_gather", "output_tensors", "shape"),
    "_allgather_base_": ("all_gather_into_tensor", "input_tensor", "size"),
    "allgather_coalesced_": ("all_gather_coalesced", "input_list", "dtype"),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor_coalesced", "inputs", "size"),
    "gather_": ("gather", "input_tensors", "shape"),
    "scatter_": ("scatter", "output_tensors", "shape"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors", "shape"),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", "input_tensor", "size"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor_coalesced", "inputs", "size"),
    "alltoall_": ("all_to_all", "input_tensors", "dtype"),
    "alltoall_base_": ("all_to_all_single", "input", "dtype"),
    "barrier": ("barrier", None, "dtype"),
    "monitored_barrier_": ("monitored_barrier", None, None),
    "send": ("send", "tensors", None),
    "recv_": ("recv", "tensors", None),
    "recv_any_source_": ("recv", "tensors", None),
}
_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_MOST_SHOWN = 4


@dataclass
class _Recorder:
    channel: Channel | None = None
    rank_and_size: tuple[int, int] = (0, 0)
    library: Any = None


_recorder = _Recorder()
failure_so_far: Callable[[], BaseException | None] = lambda: None  # noqa: E731


def report_to(channel: Channel | None, rank: int, world_size: int) -> None:
    _recorder.channel, _recorder.rank_and_size = channel, (rank, world_size)
    if channel:
        when_imported("torch", lambda torch: install())
    elif _recorder.library:
        _recorder.library._destroy()


def install() -> None:
    """Does nothing without torch, or with one whose private interfaces differ."""
    torch = sys.modules.get("torch")
    if not torch or _recorder.library:
        return
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        _recorder.library = torch.library.Library("c10d", "IMPL")
        for name in _OPERATORS:
            if hasattr(torch.ops.c10d, name):
                kernel = _kernel(torch, name, below)
                _recorder.library.impl(name, kernel, "BackendSelect", with_keyset=True)
        # torch.compile would otherwise trace the kernel when compiled code calls a collective.
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))


def _kernel(torch: Any, name: str, below: Any) -> Any:
    operator = getattr(torch.ops.c10d, name).default
    parameters = [argument.name for argument in operator._schema.arguments]

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if _recorder.channel:
            with contextlib.suppress(Exception):  # a call that cannot be described still has to run
                given = dict(zip(parameters, arguments, strict=False))
                _recorder.channel.send(_describe(torch, name, given))
        return operator.redispatch(keys & below, *arguments, **keywords)

    return kernel


def _describe(torch: Any, name: str, given: dict[str, Any]) -> Called:
    title, shown, compared = _OPERATORS[name]
    group = torch.distributed.ProcessGroup.unbox(given["process_group"])
    members = _members(torch.distributed, group)
    tensors = _flat(given[shown]) if shown else []
    options = [_REDUCTIONS[given["reduce_op"].op()]] if "reduce_op" in given else []
    for parameter, label in (("root_rank", "root"), ("dst", "dst"), ("src", "src")):
        if parameter in given:
            options.append(f"{label}={members[given[parameter]] if members else given[parameter]}")
    texts = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors]
    if len(texts) > _MOST_SHOWN:
        texts[_MOST_SHOWN:] = [f"{len(texts) - _MOST_SHOWN} more"]
    text, line = f"{title}({', '.join(texts + options)})", _caller(torch)
    error = sys.exception() or failure_so_far()
    handling = f"{type(error).__name__}: {error}"[:4000] if error else ""
    if members and compared and not any(tensor.is_meta or hasattr(tensor, "fake_mode") for tensor in tensors):
        must_match = repr((title, options, _layout(tensors, compared)))
        return Called(text, line, handling, group.group_name, members, must_match)
    return Called(text, line, handling)


def _members(distributed: Any, group: Any) -> list[int] | None:
    """None for a group that is not made of the supervisor's ranks, such as a fake one."""
    with contextlib.suppress(KeyError, ValueError):
        ours = (distributed.get_rank(), distributed.get_world_size()) == _recorder.rank_and_size
        if ours and distributed.get_backend(group) not in ("fake", "threaded"):
            return list(distributed.get_process_group_ranks(group))
    return None


def _flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _layout(tensors: list[Any], compared: str) -> Any:
    if compared == "dtype":
        return sorted({str(tensor.dtype) for tensor in tensors})
    if compared == "size":
        return [(tensor.dtype, tensor.numel()) for tensor in tensors]
    # A scalar against a tensor of one element is common, and harmless.
    return [(tensor.dtype, [size for size in tensor.shape if size != 1]) for tensor in tensors]


def _caller(torch: Any) -> str:
    inner = (os.path.dirname(torch.__file__) + os.sep, __file__)
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(inner):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
