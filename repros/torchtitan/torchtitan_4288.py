"""`NoParallel` replicates a module over the tensor-parallel mesh, and converts its output at the end. That
hook takes the output for one `DTensor`, so a module that returns a tuple, list or dict, as many routers and
attention blocks do, cannot be wrapped. Every `DTensor` leaf should be moved to `output_layout`, and made
local under `use_local_output=True`; the other leaves and the structure should stay as they are.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils._pytree import tree_flatten

from distrepro.cases import Case

CASE = Case(
    id="torchtitan-4288",
    package="torchtitan",
    title="NoParallel fails on tuple, list and dict outputs",
    link="https://github.com/pytorch/torchtitan/pull/4288",
    kind="crash",
    when="A module under NoParallel returns a tuple, list or dict.",
    harm="The first forward pass raises AttributeError.",
    symptom=r"AttributeError: '(tuple|list|dict)' object has no attribute 'placements'",
    component=[
        "torchtitan.distributed:NoParallel",
        "torchtitan.distributed.tensor_parallel:NoParallel",
        "torchtitan.experiments.llama4.infra.expert_parallel:NoParallel",
    ],
    variants={"container": ["tuple", "list", "dict"]},
    features=["tensor-parallel"],
    signs=["NoParallel"],
    at_fault="torchtitan.distributed.tensor_parallel:NoParallel._prepare_output_fn",
)


class Gate(torch.nn.Module):
    """A linear layer whose scores are returned as `pack` arranges them."""

    def __init__(self, pack: Callable[[Any], Any]) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(6.0).reshape(3, 2))
        self.pack = pack

    def forward(self, rows: Any) -> Any:
        return self.pack(rows @ self.weight)


def check_outputs(style: Any, pack: Callable[[Any], Any], use_local_output: bool, device: Any) -> None:
    """The wrapped module gives each rank its rows of a plain module's outputs, and the same gradients."""
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    plain = Gate(pack).to(device)
    wrapped = parallelize_module(
        copy.deepcopy(plain),
        init_device_mesh(device.type, (world_size,)),
        style(output_layout=Shard(0), use_local_output=use_local_output),
    )
    rows = torch.arange(6.0 * world_size, device=device).reshape(-1, 3).requires_grad_()
    plain_rows = rows.detach().clone().requires_grad_()
    leaves, structure = tree_flatten(wrapped(rows))
    plain_leaves, plain_structure = tree_flatten(plain(plain_rows))
    assert structure == plain_structure, f"the output is {structure}, expected {plain_structure}"

    loss: Any = 0
    plain_loss: Any = 0
    for leaf, plain_leaf in zip(leaves, plain_leaves, strict=True):
        if not getattr(plain_leaf, "requires_grad", False):
            assert leaf is plain_leaf, f"{plain_leaf!r} is no DTensor, yet came out as {leaf!r}"
            continue
        assert isinstance(leaf, DTensor) != use_local_output, f"{use_local_output=} gave a {type(leaf)}"
        if not use_local_output:
            assert leaf.placements == (Shard(0),), f"a leaf is placed {leaf.placements}, expected Shard(0)"
            leaf = leaf.to_local()
        torch.testing.assert_close(leaf, plain_leaf.chunk(world_size)[rank])
        loss += leaf.square().sum()
        plain_loss += plain_leaf.square().sum()

    loss.backward()
    plain_loss.backward()
    torch.testing.assert_close(wrapped.weight.grad.full_tensor(), plain.weight.grad)
    torch.testing.assert_close(rows.grad, plain_rows.grad)


def control(component: Any, rank_device: Any) -> None:
    for use_local_output in (True, False):
        check_outputs(component, lambda scores: scores, use_local_output, rank_device)


def trigger(component: Any, rank_device: Any, container: str) -> None:
    mask = torch.ones(2)

    def pack(scores: Any) -> Any:
        parts = {"scores": scores, "mask": mask, "cache": None, "more": [{"top": scores * 2}, "label"]}
        return {"tuple": tuple(parts.values()), "list": list(parts.values()), "dict": parts}[container]

    for use_local_output in (True, False):
        check_outputs(component, pack, use_local_output, rank_device)
