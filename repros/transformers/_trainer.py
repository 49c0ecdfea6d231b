"""What the cases of transformers' `Trainer`, and of trainers built on it, share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

Row = dict[str, torch.Tensor]


def arguments(folder: Path, device: torch.device, kind: Any = None, **settings: Any) -> Any:
    """A quiet run on all ranks, in which a step subtracts the gradient from the weights."""
    plain = {
        "use_cpu": device.type == "cpu",
        "ddp_backend": "gloo" if device.type == "cpu" else "nccl",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "save_only_model": True,  # many releases cannot load an optimizer on several CPU ranks
        "per_device_train_batch_size": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
    }
    made = (kind or transformers.TrainingArguments)(str(folder), **{**plain, **settings})
    world_size = torch.distributed.get_world_size()
    assert made.world_size == world_size, f"transformers sees {made.world_size} of {world_size} ranks"
    return made


def tiny_model(name: str, seed: int = 0, **settings: Any) -> Any:
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(seed)
    return kind(kind.config_class(**sizes, **heads, pad_token_id=0, initializer_range=0.5, **settings))


def text_rows(count: int) -> list[Row]:
    """The first label is masked, since some releases count it although it is never predicted."""
    tokens = torch.randint(1, 16, (count, 5), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": torch.cat([torch.tensor([-100]), row[1:]])} for row in tokens]


def loss_scaling(over: str) -> tuple[dict[str, Any], int]:
    """Settings under which `Trainer` adds up the losses of several batches, and how many it adds."""
    steps = 2 if over == "accumulation" else 1
    settings = {"average_tokens_across_devices": over == "ranks", "gradient_accumulation_steps": steps}
    return settings, torch.distributed.get_world_size() if over == "ranks" else steps


def plain_gradient(model: Any, rows: list[Row], loss_of: Callable[[Any, Row], Any]) -> torch.Tensor:
    """The gradient of the rows' mean loss, on one process."""
    losses = [loss_of(model, {name: value[None] for name, value in row.items()}) for row in rows]
    parts = torch.autograd.grad(torch.stack(losses).mean(), list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def trained_gradient(trainer: Any) -> torch.Tensor:
    """The gradient that a run of one step applies."""
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()
    assert trainer.train().global_step == 1, "the run did not take one step"
    return before - torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach().cpu()


def assert_not_scaled(what: str, got: torch.Tensor, expected: torch.Tensor, factor: int) -> None:
    error, scaled_error = ((got - each).norm() / each.norm() for each in (expected, factor * expected))
    assert factor == 1 or not scaled_error < 1e-3, f"{what} is {factor} times the right one"
    assert error < 1e-3, f"{what} has norm {got.norm():.4f}, and is {error:.1%} off the right one"


class Recorder(torch.nn.Module):
    """A row is a number `x`, which is also its gradient and, before training, its loss."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.rows_seen: list[float] = []
        self.weights_seen: list[float] = []

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        self.rows_seen += x.tolist()
        self.weights_seen.append(self.weight.item())
        return {"loss": (self.weight * x).mean()}
