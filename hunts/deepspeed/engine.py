"""Starts an engine for an example, in one of the ways that a model can be handed to DeepSpeed."""

from typing import Any

import deepspeed
import torch

from distrepro.hunting.example import Example
from distrepro_hunts.common.models import ROWS, Block, build_model
from distrepro_hunts.deepspeed.optimizers import optimizer_arguments
from distrepro_hunts.deepspeed.settings import configuration, dtype_of


def spare_needless_work() -> None:
    deepspeed.utils.nvtx.enable_nvtx = False  # ranges for a GPU's profiler, around most calls
    # ZeRO-3 formats every parameter's values for a message that it does not print.
    torch.nn.Parameter.__repr__ = object.__repr__


def allow_fp16() -> None:
    """torch runs it on any processor, but DeepSpeed asks for one that does it fast."""
    kind = type(deepspeed.accelerator.get_accelerator())
    kind.is_fp16_supported = lambda self: True
    kind.supported_dtypes = lambda self: [torch.float32, torch.bfloat16, torch.float16]


def gather_as_nccl_does() -> None:
    """gloo copies into views of the output, which autograd forbids if that needs a gradient."""
    backend = deepspeed.comm.comm.cdb
    gather = backend.all_gather_function
    backend.all_gather_function = lambda output_tensor, input_tensor, **rest: gather(
        output_tensor.detach(), input_tensor.detach(), **rest
    )


def plain_model(example: Example) -> Any:
    """Rounded, since the engine makes its master weights from the rounded ones."""
    model = build_model(example)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.detach().copy_(tensor.detach().to(dtype_of(example)))
    return model


def start_engine(example: Example, to_load_into: bool = False, **more_config: Any) -> Any:
    config = {**configuration(example, ROWS), **more_config}
    model = plain_model(example)
    if to_load_into:  # it stands for a new process, and `zero.Init` refuses to make hpZ's groups twice
        deepspeed.utils.groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None
    # The engine takes the first rank's parameters, and leaves buffers as they are.
    if to_load_into or (example["ranks_start_apart"] and example.rank):
        for tensor in model.state_dict().values() if to_load_into else model.parameters():
            tensor.detach().add_(1)
    if example["stage"] == 3:
        # Another layout is made from a layer's weight, which `zero.Init` has partitioned by then.
        if example["layout"] == "contiguous" and example["zero_init"]:
            model = _partitioned_from_the_start(example, model, config)
        if example["leaf_modules"]:
            deepspeed.utils.set_z3_leaf_modules(model, [Block])
    if example["recompute"] and example["recompute_with"] == "deepspeed":
        name = "checkpoint" if example["recompute"] == "reentrant" else "non_reentrant_checkpoint"
        model.recomputed = getattr(deepspeed.checkpointing, name)
    arguments = optimizer_arguments(example, model, config)
    return deepspeed.initialize(model=model, config=config, **arguments)[0]


def _partitioned_from_the_start(example: Example, source: Any, config: dict[str, Any]) -> Any:
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = build_model(example)
    for weight, values in zip(model.parameters(), source.parameters(), strict=True):
        with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
            if example.rank == 0:
                weight.detach().copy_(values.detach())
    for buffer, values in zip(model.buffers(), source.buffers(), strict=True):
        buffer.copy_(values)
    return model
