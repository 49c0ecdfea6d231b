"""Puts on the CPU whatever is meant for a GPU: tensors, generators, loss scalers and compiled models."""

import threading
from functools import partial
from typing import Any

import torch
import torch.utils._device

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.on_ranks.callers import is_called_by_user
from distrepro.vetting.on_ranks.state import RankState
from distrepro.vetting.redirection import cuda

CPU = torch.device("cpu")
_Generator = torch.Generator
_RANDOM = {torch.rand, torch.randn, torch.randint, torch.randperm}
_TAKE_DEVICE = {torch.Tensor.to, torch._C._nn._parse_to}
_IS_CUDA = torch.Tensor.is_cuda.__get__


def is_gpu(device: Any) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _TAKE_DEVICE:
            arguments = [CPU if is_gpu(each) else each for each in arguments]
        elif function is torch.device:
            return (
                function("cuda", *arguments)
                if [*map(type, arguments)] == [int]
                else function(*arguments, **keywords)
            )
        elif function is torch.nn.functional.scaled_dot_product_attention and _has_sharded_heads(arguments):
            return _attention_on_shards(function, arguments, keywords)
        elif function == _IS_CUDA:
            return is_called_by_user()
        if is_gpu(keywords.get("device")):
            keywords = {**keywords, "device": CPU}
            if function in _RANDOM and keywords.get("generator") is None:
                keywords["generator"] = cuda.generator
        if keywords.get("pin_memory"):
            keywords = {**keywords, "pin_memory": False}
        return function(*arguments, **keywords)


def _has_sharded_heads(arguments: Any) -> bool:
    placements = [getattr(each, "placements", ()) for each in arguments[:3]]
    is_local = all(
        each.is_replicate() or each.is_shard(0) or each.is_shard(1) for each in next(iter(placements), ())
    )
    return len(placements) == 3 and bool(placements[0]) and len(set(placements)) == 1 and is_local


def _attention_on_shards(attend: Any, arguments: Any, keywords: Any) -> Any:
    """DTensor has rules for the GPU's kernels, but none for the CPU's."""
    query = arguments[0]
    local = attend(*(each.to_local() for each in arguments[:3]), *arguments[3:], **keywords)
    return type(query).from_local(local, query.device_mesh, query.placements)


class _AnyGenerator(type):
    def __call__(cls, device: Any = CPU) -> Any:
        return _Generator()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)


def install(state: RankState) -> None:
    OnCpu().__enter__()
    # The mode holds for one thread, and is off inside a call that it has seen.
    wrap(threading.Thread, "_bootstrap_inner", _with_mode)
    wrap(torch.autograd, "_engine_run_backward", _with_mode)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *arguments, **keywords: tensor
    torch.Tensor.record_stream = lambda tensor, stream: None
    wrap(torch.Tensor, "type", _type)
    wrap(torch, "set_default_tensor_type", lambda set_type, name: set_type(_cpu_type(name)))
    wrap(torch.utils._device.DeviceContext, "__init__", _on_cpu_by_default)
    torch.Generator = _AnyGenerator("Generator", (), {})
    wrap(torch.amp.GradScaler, "__init__", _scaler)
    wrap(torch.serialization, "_get_restore_location", _restore_location)
    wrap(torch.utils.data.DataLoader, "__init__", partial(_loader, state.plan.most_workers))
    wrap(torch, "compile", _uncompiled)
    torch.nn.SyncBatchNorm.forward = torch.nn.modules.batchnorm._BatchNorm.forward


def _with_mode(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    with OnCpu():
        return function(*arguments, **keywords)


def _cpu_type(name: Any) -> Any:
    return name.replace(".cuda.", ".") if isinstance(name, str) else name


def _type(convert: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return convert(*map(_cpu_type, arguments), **keywords)


def _on_cpu_by_default(initialise: Any, context: Any, device: Any) -> None:
    initialise(context, CPU if is_gpu(device) else device)


def _scaler(initialise: Any, scaler: Any, device: Any = "cpu", *arguments: Any, **keywords: Any) -> None:
    """CUDA's would turn itself off, and hide what is done to gradients that are still scaled."""
    initialise(scaler, "cpu", *arguments, **keywords)


def _restore_location(find: Any, location: Any) -> Any:
    return find(location if location == "meta" else "cpu")


def _loader(most_workers: int, initialise: Any, loader: Any, /, *arguments: Any, **keywords: Any) -> None:
    initialise(loader, *arguments, **keywords)
    loader.pin_memory = False
    loader.num_workers = min(loader.num_workers, most_workers)


def _uncompiled(compile_it: Any, model: Any = None, **options: Any) -> Any:
    """It keeps the wrapper, whose `_orig_mod` scripts rely on."""
    torch.compiler.set_stance("force_eager")
    return compile_it(model, backend="eager")
