"""Makes every process group one of gloo on this machine, and every wrapper of a model one for the CPU."""

import inspect
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from distrepro.ranks.rendezvous import LOOPBACK, ON_LOOPBACK
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap, wrap_everywhere
from distrepro.vetting.notes import Joined
from distrepro.vetting.on_ranks.callers import is_called_by_user
from distrepro.vetting.on_ranks.state import RankState
from distrepro.vetting.redirection.tensors import CPU

_groups: list[Any] = []  # freeing one together with its DDP can deadlock while a function mode is on


def with_arguments(**forced: Any) -> Callable[..., Any]:
    """A wrapper that sets those of these arguments that the function has, however they were passed."""

    def wrapper(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(function).bind(*arguments, **keywords)
        call.arguments.update({name: forced[name] for name in forced.keys() & call.signature.parameters})
        return function(*call.args, **call.kwargs)

    return wrapper


def install(state: RankState, take_seat: Callable[[int, int], None]) -> None:
    numbers, asked = itertools.count(), [""]

    def join(initialise: Any, /, *arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(initialise).bind(*arguments, **keywords).arguments
        rank, size = (_given_or_set(given, name) for name in ("rank", "world_size"))
        if not state.is_rank:
            take_seat(rank, size)
        asked[0] = str(given.get("backend") or "nccl")
        os.environ.update(ON_LOOPBACK, MASTER_ADDR=LOOPBACK)
        state.tell(Joined(size))
        store = dist.FileStore(os.path.join(state.folder, f"store-{next(numbers)}"))
        initialise("gloo", store=store, rank=rank, world_size=size)
        _groups.append(dist.group.WORLD)

    def backend(truth: Any, /, *arguments: Any, **keywords: Any) -> Any:
        real = truth(*arguments, **keywords)
        return "nccl" if asked[0] == "nccl" and is_called_by_user() else real

    def mesh(initialise: Any, /, *arguments: Any, **keywords: Any) -> None:
        state.has_mesh = True
        with_arguments(device_type="cpu")(initialise, *arguments, **keywords)

    wrap_everywhere(c10d, "init_process_group", join)
    wrap(dist, "get_backend", backend)
    wrap_everywhere(c10d, "new_group", with_arguments(backend="gloo", pg_options=None, device_id=None))
    wrap(dist, "barrier", with_arguments(device_ids=None))
    for name in ("all_reduce", "reduce", "reduce_scatter_tensor"):
        wrap(dist, name, _averaging)
    wrap(DeviceMesh, "__init__", mesh)
    wrap(DistributedDataParallel, "__init__", with_arguments(device_ids=None, output_device=None))
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda ddp, module: None
    when_imported(
        "torch.distributed.fsdp",
        lambda fsdp: wrap(fsdp.FullyShardedDataParallel, "__init__", with_arguments(device_id=CPU)),
    )


def _given_or_set(given: dict[str, Any], name: str) -> int:
    if given.get(name) not in (None, -1):
        return int(given[name])
    if name.upper() not in os.environ:
        raise ValueError(f"init_process_group got no {name}, and {name.upper()} is not set")
    return int(os.environ[name.upper()])


def _averaging(collective: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """NCCL can average, which gloo cannot in every release."""
    if not any(each is dist.ReduceOp.AVG for each in (*arguments, keywords.get("op"))):
        return collective(*arguments, **keywords)
    call = inspect.signature(collective).bind(*arguments, **keywords)
    call.arguments["op"] = dist.ReduceOp.SUM
    if work := collective(*call.args, **call.kwargs):
        work.wait()
    result, size = call.args[0], dist.get_world_size(call.arguments.get("group"))
    with torch.no_grad():  # autograd does not see a collective's average either
        result.data.div_(size, rounding_mode=None if result.is_floating_point() else "trunc")
    return work
