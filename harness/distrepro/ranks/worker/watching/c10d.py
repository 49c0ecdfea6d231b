"""What the checks of collectives and of races both know of torch: its operators, and who called one."""

import os
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

OWN_FOLDER = os.path.dirname(unmocked.__file__) + os.sep  # all of the worker
# torch's decorators use the first four, and the others call a tensor's methods.
_GO_BETWEENS = ("typing_extensions", "warnings", "_py_warnings", "contextlib", "copy", "pickle")


class Operator(NamedTuple):
    title: str  # its usual name
    shown: str | None  # the argument that describes a call
    compared: str | None  # how much of that must be the same on every rank
    output: str | None = None  # the arguments that it writes and reads
    input: str | None = None


_LISTS = ("output_tensors", "input_tensors")
_SINGLE = ("output_tensor", "input_tensor")
OPERATORS = {
    "allreduce_": Operator("all_reduce", "tensors", "shape", "tensors"),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", "tensors", "shape", "tensors"),
    "broadcast_": Operator("broadcast", "tensors", "shape", "tensors"),
    "reduce_": Operator("reduce", "tensors", "shape", "tensors"),
    "allgather_": Operator("all_gather", "output_tensors", "shape", *_LISTS),
    "_allgather_base_": Operator("all_gather_into_tensor", "input_tensor", "size", *_SINGLE),
    "allgather_coalesced_": Operator(
        "all_gather_coalesced", "input_list", "dtype", "output_lists", "input_list"
    ),
    "allgather_into_tensor_coalesced_": Operator(
        "all_gather_into_tensor_coalesced", "inputs", "size", "outputs", "inputs"
    ),
    "gather_": Operator("gather", "input_tensors", "shape", *_LISTS),
    "scatter_": Operator("scatter", "output_tensors", "shape", *_LISTS),
    "reduce_scatter_": Operator("reduce_scatter", "input_tensors", "shape", *_LISTS),
    "_reduce_scatter_base_": Operator("reduce_scatter_tensor", "input_tensor", "size", *_SINGLE),
    "reduce_scatter_tensor_coalesced_": Operator(
        "reduce_scatter_tensor_coalesced", "inputs", "size", "outputs", "inputs"
    ),
    "alltoall_": Operator("all_to_all", "input_tensors", "dtype", *_LISTS),
    "alltoall_base_": Operator("all_to_all_single", "input", "dtype", "output", "input"),
    "barrier": Operator("barrier", None, "dtype"),
    "monitored_barrier_": Operator("monitored_barrier", None, None),
    "send": Operator("send", "tensors", "size", None, "tensors"),
    "recv_": Operator("recv", "tensors", "size", "tensors"),
    "recv_any_source_": Operator("recv", "tensors", "size", "tensors"),
}


def flat(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def tensor_text(tensor: Any) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def caller(torch_folder: str) -> str:
    """The innermost line outside torch, or in the tests that its wheel carries."""
    frame: Any = Real.getframe()
    while frame:
        file = frame.f_code.co_filename
        is_inside = file.startswith((torch_folder, OWN_FOLDER)) and not file.endswith("_test.py")
        if not (is_inside or frame.f_globals.get("__name__") in _GO_BETWEENS):
            break
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}" if frame else ""


def hide_from_compiler(torch: Any, entries: Iterable[CodeType]) -> None:
    """torch.compile would otherwise trace these when compiled code comes to call them."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        for code in entries:
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        return
    # torch 2.6 cannot skip what a function calls, so each of ours is named.
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(unmocked.__package__)]
    values = [value for module in modules for value in vars(module).values()]
    methods = [member for value in values if isinstance(value, type) for member in vars(value).values()]
    for own in (*entries, *(getattr(each, "__code__", None) for each in values + methods)):
        if isinstance(own, CodeType) and own.co_filename.startswith(OWN_FOLDER):
            frames.skip_code(own)
