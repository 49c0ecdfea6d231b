"""Tells the supervisor of each collective before it starts.

It sits in torch's dispatcher, so it sees the calls of DDP, FSDP and DTensor as well as the test's own.
torch's flight recorder lacks the reduction and the root, and is lost when a mismatch aborts the rank.
A test may have mocked any function of torch.distributed, so this calls none.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.channel import Channel, Message
from distrepro.ranks.worker.messages import Called, Unchecked
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching.c10d import (
    OPERATORS,
    OWN_FOLDER,
    caller,
    flat,
    hide_from_compiler,
    tensor_text,
)
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap

__builtins__ = unmocked.BUILTINS

_REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_PEERS = {"root_rank": "root", "dst": "dst", "src": "src"}
_MOST_SHOWN = 4


@dataclass
class _Recorder:
    channel: Channel | None = None
    pid: int = 0
    rank: int = 0
    world_size: int = 0
    library: Any = None
    problem: str = ""  # why it could not be installed
    is_told_reduction: bool = False  # slow to ask each time
    # Of torch, as they were at its import.
    c10d: Any = None
    unbox: Any = None
    folder: str = ""


_recorder = _Recorder()
listeners: list[Callable[[str, dict[str, Any]], None]] = []  # each gets a call's title and arguments
failure_so_far: Callable[[], BaseException | None] = lambda: None  # noqa: E731


def report_to(channel: Channel | None, rank: int, world_size: int) -> None:
    _recorder.channel, _recorder.pid = channel, Real.getpid()
    _recorder.rank, _recorder.world_size = rank, world_size
    if channel:
        when_imported("torch", lambda torch: install())
    elif _recorder.library:
        _recorder.library._destroy()


def say_if_off() -> None:
    if _recorder.channel and _recorder.problem:
        _recorder.channel.send(Unchecked(_recorder.problem, "all"))


def install() -> None:
    torch, c10d = sys.modules.get("torch"), sys.modules.get("torch.distributed.distributed_c10d")
    if not (torch and c10d) or _recorder.library or _recorder.problem:
        return
    try:
        _recorder.c10d, _recorder.unbox = c10d, c10d.ProcessGroup.unbox
        _recorder.folder = f"{torch.__path__[0]}{os.sep}"
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        kernels = {name: _kernel(getattr(torch.ops.c10d, name).default, name, below) for name in OPERATORS}
        hide_from_compiler(torch, [kernels["send"].__code__])
        _recorder.library = torch.library.Library("c10d", "IMPL")
        for name, kernel in kernels.items():
            _recorder.library.impl(name, kernel, "BackendSelect", with_keyset=True)
        parameters = list(inspect.signature(c10d._new_process_group_helper).parameters)
        wrap(c10d, "_new_process_group_helper", functools.partial(_new_group, parameters))
    except (AttributeError, RuntimeError, TypeError) as error:
        _recorder.problem = f"torch {torch.__version__} cannot be hooked into ({error})"
        say_if_off()


def _kernel(operator: Any, name: str, below: Any) -> Any:
    parameters = [argument.name for argument in operator._schema.arguments]
    title, describe = OPERATORS[name].title, functools.partial(_describe, name)

    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        _tell(title, describe, dict(zip(parameters, arguments, strict=False)))
        return operator.redispatch(keys & below, *arguments, **keywords)

    return kernel


def _new_group(parameters: list[str], make: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """gloo's ranks wait for each other as they make a group, and that passes through no operator."""
    _tell("new_group", _describe_new_group, dict(zip(parameters, arguments, strict=False), **keywords))
    return make(*arguments, **keywords)


def _tell(title: str, describe: Callable[[dict[str, Any]], list[Message]], given: dict[str, Any]) -> None:
    if not _recorder.channel or Real.getpid() != _recorder.pid:  # a test's own fork is no rank
        return
    for listener in listeners:
        listener(title, given)
    try:
        messages = describe(given)
    except Exception as error:  # the call still has to run
        messages = [Unchecked(f"a call of {title} could not be read ({error!r})", "all")]
    for message in messages:
        _recorder.channel.send(message)


def _describe_new_group(given: dict[str, Any]) -> list[Message]:
    members = sorted(given["global_ranks_in_group"])  # empty for a new world
    if _recorder.rank not in members or not _numbers_ranks_as_we_do():
        return []
    seen = (f"new_group({members})", caller(_recorder.folder), *_handling())
    timeout = given["timeout"].total_seconds()
    return [Called(*seen, given["group_name"], members, is_meeting=True, timeout=timeout)]


def _describe(name: str, given: dict[str, Any]) -> list[Message]:
    title, shown, compared, _, _ = OPERATORS[name]
    group = _recorder.unbox(given["process_group"])
    known = _recorder.c10d._world  # torch's record of its groups
    backend, members = known.pg_map.get(group, [""])[0], list(known.pg_group_ranks.get(group, ()))
    tensors = flat(given[shown]) if shown else []
    reduction = _reduction(given["reduce_op"]) if "reduce_op" in given else ""
    peers = {label: given[key] for key, label in _PEERS.items() if key in given}
    options = [f"{label}={members[peer] if members else peer}" for label, peer in peers.items()]
    texts = list(map(tensor_text, tensors))
    if "," in backend and tensors:  # each kind of device has a backend of its own, so ranks must agree on it
        options.append(f"device={tensors[0].device.type}")
    if len(texts) > _MOST_SHOWN:
        texts[_MOST_SHOWN:] = [f"{len(texts) - _MOST_SHOWN} more"]
    arguments = ", ".join(filter(None, [*texts, reduction, *options]))
    seen = (f"{title}({arguments})", caller(_recorder.folder), *_handling())

    reaches_a_peer = group.size() > 1 and backend not in ("fake", "threaded")
    if not reaches_a_peer or any(t.is_meta or hasattr(t, "fake_mode") for t in tensors):
        return [Called(*seen)]
    is_transfer = "tag" in given
    if members and len(members) == _recorder.world_size and not is_transfer:
        members = list(range(len(members)))  # every rank, however this group numbers them
    elif not members:
        return [Unchecked("a group was made without torch.distributed's functions", "partial"), Called(*seen)]
    elif not _numbers_ranks_as_we_do():
        return [Unchecked("a test started a world that numbers the ranks anew", "partial"), Called(*seen)]
    timeout = _timeout(group, given)
    if not compared:
        return [Called(*seen, group.group_name, members, is_meeting=True, timeout=timeout)]
    layout = _layout(tensors, compared)
    if not is_transfer:
        must_match = repr((title, options, layout))
        return [Called(*seen, group.group_name, members, must_match, reduction, timeout=timeout)]
    if not peers and len(members) > 2:
        return [Unchecked("a receive names no sender", "transfers"), Called(*seen)]
    peer = members[next(iter(peers.values()), 1 - group.rank())]
    ends = [_recorder.rank, peer] if title == "send" else [peer, _recorder.rank]
    tag = 0 if tensors[0].is_cuda and "nccl" in backend else given["tag"]  # NCCL ignores it
    return [Called(*seen, f"{group.group_name} {tag}", ends, repr(layout), is_transfer=True, timeout=timeout)]


def _numbers_ranks_as_we_do() -> bool:
    world = _recorder.c10d._world.default_pg
    return (world.rank(), world.size()) == (_recorder.rank, _recorder.world_size)


def _timeout(group: Any, given: dict[str, Any]) -> float:
    if (milliseconds := given.get("timeout", -1)) > 0:
        return float(milliseconds / 1000)
    with Real.suppress(AttributeError, IndexError, RuntimeError):  # not every backend tells
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return 0.0


def _reduction(boxed: Any) -> str:
    """Before torch 2.10 the dispatcher's object tells nothing, and only a caller in Python knows."""
    _recorder.is_told_reduction = _recorder.is_told_reduction or "op" in boxed._method_names()
    if _recorder.is_told_reduction:
        return _REDUCTIONS[boxed.op()]
    frame: Any = Real.getframe()
    while frame and frame.f_code.co_filename.startswith((OWN_FOLDER, f"{_recorder.folder}_ops.py")):
        frame = frame.f_back
    options = frame.f_locals.get("opts") if frame and frame.f_globals is vars(_recorder.c10d) else None
    return _REDUCTIONS[int(options.reduceOp.op)] if hasattr(options, "reduceOp") else ""  # type: ignore[union-attr]


def _layout(tensors: list[Any], compared: str) -> Any:
    if compared == "dtype":
        return sorted({str(tensor.dtype) for tensor in tensors})
    if compared == "size":
        return [(tensor.dtype, tensor.numel()) for tensor in tensors]
    # A scalar against a tensor of one element is common, and harmless.
    return [(tensor.dtype, [size for size in tensor.shape if size != 1]) for tensor in tensors]


def _handling() -> tuple[str, tuple[Any, ...]]:
    """The exception that this call is made during, and where that has got to."""
    error = Real.exception()
    caught = error and error.__traceback__
    place = (caught.tb_frame.f_code.co_filename, caught.tb_lineno, caught.tb_frame.f_lineno) if caught else ()
    error = error or failure_so_far()
    return f"{type(error).__name__}: {error}"[:4000] if error else "", place
