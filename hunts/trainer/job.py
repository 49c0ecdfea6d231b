"""The `trainer` hunt's training script, and what its ranks see."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import Trainer, TrainerCallback

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example
from distrepro_hunts.common.releases import call_if_offered
from distrepro_hunts.trainer.tasks import Row, Task, as_dataset, collate, indices_in

RATE = 0.05
_EPSILON = 1e-3  # Adam's; its usual one would make a whole step out of a gradient's rounding


@dataclass
class History:
    """What one rank saw of a run."""

    windows: list[list[list[int]]] = field(default_factory=list)  # by step and batch, the rows
    epochs: list[int] = field(default_factory=list)  # by step
    weights: list[dict[str, Any]] = field(default_factory=list)  # after each step
    tokens: int = 0  # with their padding


class TrainerSpec:
    """What an example's options come to. One that the others leave without effect is not read."""

    def __init__(self, example: Example) -> None:
        self.example, self.task, self.ranks = example, Task(example), example.world_size
        # With experts, batches stay equal: the other ways of loading end an epoch with a shorter one.
        is_free = not self.task.has_experts
        self.dataset = example["dataset"] if is_free else "map"
        self.sampling = example["train_sampling_strategy"] if is_free and self.dataset == "map" else "random"
        is_free &= self.sampling != "batch_rebalance"  # it deals the rows to the ranks itself
        self.splits = is_free and example["split_batches"]
        self.dispatch = example["dispatch_batches"] if is_free else None
        self.dispatches = self.dataset != "map" if self.dispatch is None else self.dispatch
        self.round_size = example["batch_size"] * self.ranks  # rows in one batch of each rank
        self.drops_last = example["dataloader_drop_last"]
        self.evaluation = example["evaluation"]
        self.trains = self.evaluation in (None, "at each step") or example["trains_first"]
        if self.trains:
            self._plan_training()

    def _plan_training(self) -> None:
        example = self.example
        self.accumulation = example["gradient_accumulation_steps"]
        step_size = self.round_size * self.accumulation
        size = example["batches"] * self.round_size + example["leftover"]
        unit = step_size if self.sampling == "batch_rebalance" else self.round_size
        self.rows = self.task.rows(max(size, unit), is_for_training=True)
        self.kept = len(self.rows) - len(self.rows) % unit * self.drops_last
        self.steps_per_epoch = math.ceil(self.kept / step_size)
        self.steps = example["max_steps"] or math.ceil(example["num_train_epochs"] * self.steps_per_epoch)
        self.stop = (
            1 + (example["resume"] - 1) % (self.steps - 1) if self.steps > 1 and example["resume"] else 0
        )
        self.decay = example["weight_decay"] if example["optim"] == "adamw_torch" else 0.0
        self.warmup = 0 if example["lr_scheduler_type"] == "constant" else example["warmup_steps"]

    @functools.cached_property
    def eval_rows(self) -> list[Row]:
        # drop_last drops these rows too, and accelerate leaves the padding of an unsized shard to the script.
        is_whole = self.drops_last or (self.dataset == "stream" and not self.dispatches)
        size = 2 * self.round_size + (0 if is_whole else self.example["eval_leftover"])
        return self.task.rows(size, is_for_training=False)

    def rate_factor(self, step: int) -> float:
        if step < self.warmup:
            return float(step / self.warmup)
        progress = (step - self.warmup) / max(1, self.steps - self.warmup)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return float(factors[self.example["lr_scheduler_type"]])

    def optimizer(self, model: Any) -> tuple[Any, Any]:
        weights, kind = dict(model.named_parameters()), self.example["optim"]
        if kind == "adamw_torch":
            # As documented, biases and norms do not decay.
            decays = {
                name: self.decay * (each.dim() > 1 and "bias" not in name) for name, each in weights.items()
            }
            groups = [{"params": [weights[name]], "weight_decay": decay} for name, decay in decays.items()]
            optimizer = torch.optim.AdamW(groups, RATE, eps=_EPSILON)
        else:
            optimizer = torch.optim.SGD(weights.values(), RATE, momentum=0.0 if kind == "sgd" else 0.5)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rate_factor(step))


class Watcher(TrainerCallback):
    def __init__(self, save_after: int) -> None:
        self.history, self._save_after, self._epoch = History(), save_after, 0
        self.window: list[list[int]] = []

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._epoch += 1

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.history.windows.append(self.window)
        self.history.epochs.append(self._epoch)
        self.history.weights.append(
            {name: each.detach().numpy().copy() for name, each in model.named_parameters()}
        )
        self.window = []
        control.should_save = state.global_step == self._save_after


class WatchedTrainer(Trainer):
    def __init__(self, spec: TrainerSpec, save_after: int = 0) -> None:
        self.watcher, task, model = Watcher(save_after), spec.task, spec.task.model()
        self.evaluated: list[list[int]] = []  # by batch, the rows
        self.given_to_metrics: list[tuple[Any, bool]] = []
        parts: dict[str, Any] = {}
        if spec.trains:
            parts["train_dataset"] = as_dataset(spec.rows, spec.dataset)
            if spec.example["optim"] == "the script's own":
                parts["optimizers"] = spec.optimizer(model)
        if spec.evaluation:
            parts |= {
                "eval_dataset": as_dataset(spec.eval_rows, spec.dataset),
                "compute_metrics": self._metrics,
            }
            if task.has_experts or task.target == "translation":
                parts["preprocess_logits_for_metrics"] = _logits_alone
        if task.loss_source == "compute_loss_func":
            parts["compute_loss_func"] = task.loss_function
        # The batches that rank 0 joins and deals out must be of one width.
        collator = functools.partial(collate, to_full_width=spec.dispatches)
        super().__init__(model, _arguments(spec), collator, callbacks=[self.watcher], **parts)
        self.remove_callback(transformers.PrinterCallback)
        if self.args.world_size != spec.ranks:
            raise NotOffered("this release does not see the other ranks on CPU")

    def training_step(self, model: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        self.watcher.window.append(indices_in(inputs))
        self.watcher.history.tokens += inputs["input_ids"].numel()
        return super().training_step(model, inputs, *rest, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *rest: Any, **keywords: Any) -> Any:
        self.evaluated.append(indices_in(inputs))
        return super().prediction_step(model, inputs, *rest, **keywords)

    def _metrics(self, prediction: Any, compute_result: bool = True) -> dict[str, float]:
        self.given_to_metrics.append((prediction, compute_result))
        return {}


def _arguments(spec: TrainerSpec) -> Any:
    example = spec.example
    size = spec.round_size if spec.splits else example["batch_size"]
    settings = {
        "per_device_train_batch_size": size,
        "per_device_eval_batch_size": size,
        "dataloader_drop_last": spec.drops_last,
        "label_smoothing_factor": spec.task.smoothing,
        "average_tokens_across_devices": spec.task.weightings()[0] != "each rank's tokens",
        "accelerator_config": {"split_batches": spec.splits, "dispatch_batches": spec.dispatch},
        "data_seed": example["data_seed"],
    }
    if spec.sampling != "random":
        settings["train_sampling_strategy"] = spec.sampling
    if spec.trains:
        as_named = ["gradient_accumulation_steps", "max_grad_norm", "lr_scheduler_type", "logging_steps"]
        settings |= {name: example[name] for name in [*as_named, "include_num_input_tokens_seen"]}
        by_steps = spec.dataset == "stream" or example["max_steps"]
        settings |= (
            {"max_steps": spec.steps} if by_steps else {"num_train_epochs": example["num_train_epochs"]}
        )
        settings |= {"optim": "adamw_torch" if example["optim"] == "adamw_torch" else "sgd"}
        settings |= {"learning_rate": RATE, "adam_epsilon": _EPSILON}
        settings |= {"weight_decay": spec.decay, "warmup_steps": spec.warmup}
        if not spec.task.is_plain and example["activation_checkpointing"]:
            is_renamed = hasattr(transformers.TrainingArguments, "activation_checkpointing")
            name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
            settings |= {name: True, f"{name}_kwargs": {"use_reentrant": False}}
    if spec.evaluation:
        as_named = ["eval_accumulation_steps", "eval_do_concat_batches", "batch_eval_metrics"]
        settings |= {name: example[name] for name in as_named}
        settings |= {"eval_strategy": "steps", "eval_steps": 1} if spec.evaluation == "at each step" else {}
    local = {"use_cpu": True, "ddp_backend": "gloo", "report_to": "none", "dataloader_pin_memory": False}
    return call_if_offered(
        transformers.TrainingArguments,
        str(example.folder),
        save_strategy="no",
        disable_tqdm=True,
        **local,
        **settings,
    )


def _logits_alone(outputs: Any, labels: Any) -> Any:
    """A balancing loss comes before the logits, and an encoder's states come after them."""
    return outputs if torch.is_tensor(outputs) else next(each for each in outputs if each.dim() == 3)
