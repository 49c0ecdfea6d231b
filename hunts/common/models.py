"""A tiny model with the oddities of real ones, its data, and its optimizers. It needs only torch."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from distrepro.hunting.example import Example, Option

MODEL_OPTIONS = {
    # Sizes. The first ones divide by two and by three.
    "width": Option(6, 3, 7, 16, usual=[7, 16]),
    "hidden": Option(12, 1, 5, 18, usual=[5, 18]),
    "blocks": Option(2, 1, 3, usual=[1, 3]),
    # Layers, and what they hold.
    "input": Option("embedding", "linear", usual=["linear"]),
    "bias": Option(True, False, usual=[False]),
    "norm": Option(False, True, usual=[True]),
    "buffer": Option(None, "persistent", "not_persistent", usual=["persistent", "not_persistent"]),
    "odd_parameter": Option(None, "empty", "scalar", "one_element", "four_dimensions"),
    "layout": Option("contiguous", "transposed", "channels_last", "part_of_storage", chance=0.12),
    # Parameters that do not get exactly one gradient from each backward pass.
    "tied": Option(None, "head", "blocks", usual=["head"]),
    "frozen": Option(None, "input", "block", "one_weight", "head"),
    "unused": Option(None, "parameter", "layer"),
    "sometimes_used": Option(None, "first_micro_batch", "later_micro_batches", "even_steps", "odd_steps"),
    # The forward pass.
    "block_order": Option("as_listed", "reversed", "first_twice"),
    "recompute": Option(None, "non_reentrant", "reentrant", usual=["non_reentrant"]),
    "output": Option("tensor", "tuple", "dict", usual=["tuple", "dict"]),
    # The optimizer.
    "optimizer": Option("sgd", "momentum", "adam", "adamw", usual=["momentum", "adam", "adamw"]),
    "weight_decay": Option(0.0, 0.1, usual=[0.1]),
    "groups": Option("one", "biases_apart", "blocks_apart", usual=["biases_apart"]),
    "schedule": Option(False, True, usual=[True]),
}

CLASSES = 12
ROWS = 4


class Batch(NamedTuple):
    inputs: torch.Tensor
    targets: torch.Tensor
    takes_branch: bool  # through the layer that is only sometimes used


class Block(torch.nn.Module):
    """Tensor parallelism can split `up` by columns and `down` by rows."""

    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.up = torch.nn.Linear(width, hidden, bias)
        self.down = torch.nn.Linear(hidden, width, bias)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.down(torch.tanh(self.up(x)))


class Scale(torch.nn.Module):
    """Uses a parameter of any shape, and gives each of its elements another gradient."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(values)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * (1 + self.weight.sin().sum() / max(1, self.weight.numel()))


class Model(torch.nn.Module):
    """`input`, `blocks`, then `branch`, `scales`, `norm` and `head`. A layer left out is None."""

    def __init__(self, example: Example) -> None:
        super().__init__()
        width, bias = example["width"], example["bias"]
        # Linear inputs are as wide as there are classes.
        has_embedding = example["input"] == "embedding" or example["tied"] == "head"
        self.input = (torch.nn.Embedding if has_embedding else torch.nn.Linear)(CLASSES, width)
        self.blocks: Any = torch.nn.ModuleList(
            Block(width, example["hidden"], bias) for _ in range(example["blocks"])
        )
        self.branch = torch.nn.Linear(width, width, bias) if example["sometimes_used"] else None
        self.spare = torch.nn.Linear(width, 2) if example["unused"] == "layer" else None
        if example["unused"] == "parameter":
            self.spare_weight = torch.nn.Parameter(torch.randn(5))
        self.scales = torch.nn.ModuleList(map(Scale, _odd_values(example)))
        self.norm = torch.nn.LayerNorm(width) if example["norm"] else None
        self.head = torch.nn.Linear(width, CLASSES, bias)
        self.shift: torch.Tensor | None
        shift = torch.randn(width) if example["buffer"] else None
        self.register_buffer("shift", shift, persistent=example["buffer"] == "persistent")
        listed = list(range(len(self.blocks)))
        orders = {"as_listed": listed, "reversed": listed[::-1], "first_twice": [*listed, 0]}
        self.order = orders[example["block_order"]]
        self.recompute, self.output = example["recompute"], example["output"]
        self.recomputed: Any = partial(checkpoint, use_reentrant=self.recompute == "reentrant")
        self._lay_out(example["layout"])
        self._tie(example["tied"])
        self._freeze(example["frozen"])

    def forward(self, inputs: torch.Tensor, takes_branch: bool = False) -> Any:
        x = self.input(inputs)
        if self.shift is not None:
            x = x + self.shift.to(x.dtype)
        for index in self.order:
            x = self._through(self.blocks[index], x)
        if self.branch is not None and takes_branch:
            x = x + torch.tanh(self.branch(x))
        for scale in self.scales:
            x = scale(x)
        logits = self.head(x if self.norm is None else self.norm(x))
        return {"tensor": logits, "tuple": (logits, None), "dict": {"logits": logits}}[self.output]

    def _through(self, block: Any, x: torch.Tensor) -> Any:
        if not (self.recompute and torch.is_grad_enabled()):
            return block(x)
        if self.recompute == "reentrant" and not x.requires_grad:
            x = x.detach().requires_grad_()  # torch documents that the block would get no gradients
        return self.recomputed(block, x)

    def _lay_out(self, layout: str) -> None:
        layer = self.blocks[0].up
        values = layer.weight.detach().clone()
        if layout == "transposed":
            layer.weight = torch.nn.Parameter(values.t().contiguous().t())
        elif layout == "part_of_storage":
            layer.weight = torch.nn.Parameter(torch.stack([-values, values])[1])

    def _tie(self, tied: str | None) -> None:
        if tied == "head":
            self.head.weight = self.input.weight
        elif tied == "blocks":
            self.blocks[-1].down.weight = self.blocks[0].down.weight

    def _freeze(self, frozen: str | None) -> None:
        first = self.blocks[0]
        parts = {"input": self.input, "block": first, "one_weight": first.up.weight, "head": self.head}
        if frozen:
            parts[frozen].requires_grad_(False)


def _odd_values(example: Example) -> list[torch.Tensor]:
    shapes = {"empty": (0,), "scalar": (), "one_element": (1,), "four_dimensions": (3, 2, 2, 2)}
    values = [torch.randn(shapes[example["odd_parameter"]])] if example["odd_parameter"] else []
    if example["layout"] == "channels_last":
        values.append(torch.randn(2, 3, 2, 2).contiguous(memory_format=torch.channels_last))
    return values


def build_model(example: Example, seed: int = 0) -> Model:
    """The same on every rank. Another seed gives other weights, as for a model to load a checkpoint into."""
    torch.default_generator.manual_seed(seed)
    return Model(example)


def batch_for(
    example: Example, step: int, micro_batch: int, rank: int, rows: int = ROWS, dtype: Any = torch.float32
) -> Batch:
    """All count from 0. `dtype` is that of a linear input layer's inputs."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{step} {micro_batch} {rank}".encode()))
    targets = torch.randint(CLASSES, (rows,), generator=generator)
    if example["input"] == "embedding" or example["tied"] == "head":
        inputs = torch.randint(CLASSES, (rows,), generator=generator)
    else:
        inputs = torch.randn(rows, CLASSES, generator=generator).to(dtype)
    takes_branch = {
        None: False,
        "first_micro_batch": micro_batch == 0,
        "later_micro_batches": micro_batch > 0,
        "even_steps": step % 2 == 0,
        "odd_steps": step % 2 == 1,
        "first_rank": rank == 0,  # not in MODEL_OPTIONS, since sharded training needs ranks to agree
    }[example["sometimes_used"]]
    return Batch(inputs, targets, takes_branch)


def loss_of(model: Any, batch: Batch) -> torch.Tensor:
    """The mean over the batch's rows."""
    output = model(batch.inputs, batch.takes_branch)
    if not isinstance(output, torch.Tensor):
        output = output["logits" if isinstance(output, dict) else 0]
    return torch.nn.functional.cross_entropy(output.float(), batch.targets)


def learning_rate(example: Example) -> float:
    """Large, so that an update stands out from the rounding of its weight."""
    return 0.05 if example["optimizer"].startswith("adam") else 0.25


def parameter_groups(example: Example, model: Any) -> list[dict[str, Any]]:
    """Of the trainable parameters. A second group has half the learning rate and no weight decay."""
    is_second: Callable[[str, Any], bool] = {
        "one": lambda name, weight: False,
        "biases_apart": lambda name, weight: name.endswith("bias") or "norm." in name,
        "blocks_apart": lambda name, weight: "blocks." in name,
    }[example["groups"]]
    trainable = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for name, weight in trainable if not is_second(name, weight)]},
        {
            "params": [weight for name, weight in trainable if is_second(name, weight)],
            "lr": learning_rate(example) / 2,
            "weight_decay": 0.0,
        },
    ]
    return [group for group in groups if group["params"]]


def build_optimizer(example: Example, model: Any) -> tuple[Any, Any]:
    """An optimizer, and its scheduler or None. `partial(build_optimizer, example)` suits a `Reference`."""
    optimizer = unscheduled_optimizer(example, model)
    return optimizer, build_scheduler(example, optimizer)


def unscheduled_optimizer(example: Example, model: Any) -> Any:
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "momentum": partial(torch.optim.SGD, momentum=0.9),
        # Adam's usual epsilon hides the scale of a gradient, and so a wrong one.
        "adam": partial(torch.optim.Adam, eps=0.01),
        "adamw": partial(torch.optim.AdamW, eps=0.01),
    }
    return kinds[example["optimizer"]](
        parameter_groups(example, model), lr=learning_rate(example), weight_decay=example["weight_decay"]
    )


def build_scheduler(example: Example, optimizer: Any) -> Any:
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.7) if example["schedule"] else None
