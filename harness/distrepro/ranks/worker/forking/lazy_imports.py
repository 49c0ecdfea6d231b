"""Slow imports that torch does on first use. Once a rank has needed one, the zygote does it for the rest."""

import sys

_MODULES = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.fx.experimental.symbolic_shapes",
    "torch.testing._comparison",
)


def done_here() -> list[str]:
    return [module for module in _MODULES if module in sys.modules]
