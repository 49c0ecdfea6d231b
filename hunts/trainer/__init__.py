"""transformers' Trainer: loss scaling, accumulation, evaluation and resuming.

The hunt notes which rows each rank is given at each step. One process then trains on those rows, and its
weights, losses and norms must be the Trainer's. Predictions must be those of one pass over all the rows, and
a resumed run must go on as the unbroken one did.
"""

import importlib.util
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants.exchange import gather
from distrepro.invariants.training.norms import tensor_difference
from distrepro.invariants.training.reference import Reference
from distrepro_hunts.trainer.job import RATE, History, TrainerSpec, WatchedTrainer
from distrepro_hunts.trainer.tasks import IGNORED, LIBRARY_MODELS, collate

OPTIONS = {
    "ranks": Option(2, 3, chance=0.2),
    # The model and its loss. A plain one's `forward` has fixed arguments, or divides by num_items_in_batch,
    # or takes any keywords and declines that one with accepts_loss_kwargs.
    "model": Option("plain", *LIBRARY_MODELS, chance=0.35),
    "forward": Option("fixed", "counts", "declines", chance=0.6),
    "odd_parameter": Option(None, "frozen", "unused", chance=0.15),
    "has_config": Option(True, False, chance=0.2),
    "activation_checkpointing": Option(False, True, chance=0.15),
    "loss": Option("model", "compute_loss_func", "label smoothing"),
    "average_tokens_across_devices": Option(True, False),
    # The data: `batches` of `batch_size` rows for each rank, and `leftover` rows more.
    "dataset": Option("map", "stream", "sized stream", chance=0.2),
    "batches": Option(2, 1, 3, 5, chance=0.5),
    "batch_size": Option(2, 1, 3, chance=0.2),
    "leftover": Option(0, 1, 3),
    "unequal_lengths": Option(False, True, chance=0.6),
    "labels": Option("masked prompt", "all", "one row masked"),
    "train_sampling_strategy": Option(
        "random", "sequential", "group_by_length", "batch_rebalance", chance=0.25
    ),
    "data_seed": Option(None, 7, chance=0.1),
    "dataloader_drop_last": Option(False, True, chance=0.15),
    "split_batches": Option(False, True, chance=0.1),
    "dispatch_batches": Option(None, True, False, chance=0.15),
    # The steps.
    "gradient_accumulation_steps": Option(1, 2, 3, chance=0.55),
    "num_train_epochs": Option(2, 1, 1.5, chance=0.2),
    "max_steps": Option(None, 1, 3, 5, chance=0.15),
    "optim": Option("sgd", "adamw_torch", "the script's own", chance=0.25),
    "weight_decay": Option(0.0, 0.1),
    "max_grad_norm": Option(0.0, 0.2, chance=0.2),
    "lr_scheduler_type": Option("constant", "linear", "cosine", chance=0.25),
    "warmup_steps": Option(0, 2),
    "logging_steps": Option(1, 2, chance=0.15),
    "include_num_input_tokens_seen": Option(False, True, chance=0.15),
    # Evaluation, of two batches for each rank and `eval_leftover` rows more.
    "evaluation": Option(None, "evaluate", "predict", "at each step", chance=0.4),
    "trains_first": Option(False, True),
    "eval_leftover": Option(0, 1, 3, chance=0.4),
    "eval_loss": Option(False, True, chance=0.5),
    "eval_accumulation_steps": Option(None, 1, 2),
    "eval_do_concat_batches": Option(True, False),
    "batch_eval_metrics": Option(False, True),
    # Resuming, after this step. A number beyond the run's end counts on from its start.
    "resume": Option(None, 1, 2, 3, 4, 5, 6, 7, chance=0.4),
    "dropout": Option(False, True),
}
PRELOAD = [
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "llama", "mixtral", "t5")),
    "torch._dynamo",
    "torch.distributed.algorithms.ddp_comm_hooks",
]

_TOLERANCE = 1e-3

Window = list[list[list[int]]]  # the rows of a step, by rank and batch


def warm_up() -> None:
    # The first save of a model compiles a thousand regular expressions.
    if importlib.util.find_spec("transformers.conversion_mapping"):
        importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


def run(example: Example) -> None:
    spec = TrainerSpec(example)
    trainer = WatchedTrainer(spec, spec.stop if spec.trains else 0)
    if spec.trains:
        result = trainer.train()
        histories = list(gather(trainer.watcher.history).values())
        if example.rank == 0:
            _check_steps(spec, histories, trainer.state)
            # With dropout there is no reference, and the run serves the resumed one only.
            if not spec.task.dropout:
                _check_training(spec, histories, trainer.state.log_history, result.training_loss)
        if spec.stop:
            _check_resuming(spec, trainer)
    if spec.evaluation:
        _check_evaluation(spec, trainer)


def _check_steps(spec: TrainerSpec, histories: list[History], state: Any) -> None:
    epochs = [step // spec.steps_per_epoch for step in range(spec.steps)]
    for history in histories:
        assert history.epochs == epochs, Complaint(
            "the steps are wrong", f"their epochs are {history.epochs}, not {epochs}"
        )
    windows = _windows(histories)
    for start in range(0, spec.steps, spec.steps_per_epoch):
        epoch = windows[start : start + spec.steps_per_epoch]
        sizes = [[len(batches) for batches in window] for window in epoch]
        assert all(set(each) == {spec.accumulation} for each in sizes[:-1]), Complaint(
            "a step has the wrong number of batches", f"by step and rank, {sizes}"
        )
        rows = [row for window in epoch for batches in window for batch in batches for row in batch]
        is_whole = len(epoch) == spec.steps_per_epoch
        padding = spec.round_size * (spec.accumulation if spec.sampling == "batch_rebalance" else 1) - 1
        kept = spec.kept if is_whole else len(rows)
        is_right = len(set(rows)) == kept and len(rows) <= kept + padding
        assert is_right, Complaint(
            "an epoch has the wrong rows", f"{sorted(rows)}, expected {kept} different ones"
        )
    if spec.example["include_num_input_tokens_seen"]:
        seen, tokens = state.num_input_tokens_seen, sum(history.tokens for history in histories)
        assert seen == tokens, Complaint("num_input_tokens_seen is wrong", f"{seen}, expected {tokens}")


def _check_training(
    spec: TrainerSpec, histories: list[History], logs: list[dict[str, Any]], mean_loss: float
) -> None:
    faults = []
    for weighting in spec.task.weightings():
        if not (fault := _training_fault(spec, weighting, histories, logs, mean_loss)):
            return
        faults.append(fault)
    raise AssertionError(faults[0])


def _training_fault(
    spec: TrainerSpec, weighting: str, histories: list[History], logs: list[dict[str, Any]], mean_loss: float
) -> Complaint | None:
    task, every = spec.task, spec.example["logging_steps"]
    reference = Reference(task.model(), spec.optimizer, max_grad_norm=spec.example["max_grad_norm"])
    logged, losses = {log["step"]: log for log in logs if "loss" in log}, []
    for step, window in enumerate(_windows(histories), 1):
        batches = [[collate([spec.rows[row] for row in rows]) for rows in own] for own in window]
        counts = [[1 if weighting == "batches" else task.count(batch) for batch in own] for own in batches]
        sizes = [each / (1 if weighting == "tokens" else sum(own)) for own in counts for each in own]
        reference.step([batch for own in batches for batch in own], task.mean_loss, sizes)
        losses.append(reference.loss)
        for history in histories:
            if found := reference.difference(_tensors(history.weights[step - 1])):
                return Complaint("the weights differ from one process's", f"after step {step}, {found}")
        if step % every:
            continue
        log = logged.get(step, {})
        if not _is_close(log.get("loss", math.nan), expected := sum(losses[-every:]) / every):
            return Complaint(
                "the logged loss is wrong", f"at step {step} it is {log.get('loss')}, expected {expected:.5g}"
            )
        if not _is_close(log.get("grad_norm", reference.norm), reference.norm):
            return Complaint(
                "the logged norm is wrong",
                f"at step {step} it is {log['grad_norm']}, not {reference.norm:.5g}",
            )
        # Some releases log the rate of the step to come.
        if not any(_is_close(log["learning_rate"] / RATE, spec.rate_factor(at)) for at in (step - 1, step)):
            return Complaint(
                "the logged learning rate is wrong", f"at step {step} it is {log['learning_rate']}"
            )
    if not _is_close(mean_loss, expected := sum(losses) / len(losses)):
        return Complaint("training_loss is wrong", f"{mean_loss:.5g}, expected {expected:.5g}")
    return None


def _check_resuming(spec: TrainerSpec, unbroken: WatchedTrainer) -> None:
    resumed = WatchedTrainer(spec)
    resumed.train(resume_from_checkpoint=str(spec.example.folder / f"checkpoint-{spec.stop}"))
    got, whole, where = resumed.watcher.history, unbroken.watcher.history, f"after step {spec.stop}"
    windows = gather((got.windows, whole.windows[spec.stop :])).values()
    for own, expected in windows:
        assert own == expected, Complaint(
            "a resumed run has other rows", f"{where}, {own}, expected {expected}"
        )
    start = _tensors(whole.weights[spec.stop - 1])
    for name, weight in _tensors(whole.weights[-1]).items():
        update = _tensors(got.weights[-1])[name] - start[name]
        found = tensor_difference(update, weight - start[name], _TOLERANCE, noise=1e-6)
        assert not found, Complaint(
            "a resumed run has other weights", f"{where}, the update of {name} {found}"
        )
    seen, expected = resumed.state.num_input_tokens_seen, unbroken.state.num_input_tokens_seen
    assert seen == expected, Complaint(
        "a resumed run has another num_input_tokens_seen", f"{seen}, expected {expected}"
    )
    if spec.example["logging_steps"] == 1:  # a longer mean is cut short where the run stopped
        losses, expected = (
            [log["loss"] for log in each.state.log_history if "loss" in log] for each in (resumed, unbroken)
        )
        is_same = len(losses) == len(expected) and all(map(_is_close, losses, expected))
        assert is_same, Complaint(
            "a resumed run logs other losses", f"{where}, {losses}, expected {expected}"
        )


def _check_evaluation(spec: TrainerSpec, trainer: WatchedTrainer) -> None:
    trainer.evaluated.clear()
    trainer.given_to_metrics.clear()
    if spec.evaluation == "predict":
        output = trainer.predict(trainer.eval_dataset, metric_key_prefix="eval")
        metrics = output.metrics
    else:
        metrics, output = trainer.evaluate(), None
    rounds = list(zip(*gather(trainer.evaluated).values(), strict=True))
    finals = [is_final for _, is_final in trainer.given_to_metrics]
    assert finals == [*[False] * (len(finals) - 1), True], Complaint(
        "compute_result is wrong", f"by call, {finals}"
    )
    model = trainer.model.eval()
    with torch.no_grad():
        if output:
            _check_predictions(spec, model, "predict", [output], spec.eval_rows)
        # No order is promised to compute_metrics, so it may get the rows as the model met them.
        met = [index for batches in rounds for indices in batches for index in indices]
        rows = [spec.eval_rows[index] for index in dict.fromkeys([*met, *range(len(spec.eval_rows))])]
        _check_predictions(
            spec, model, "compute_metrics", [part for part, _ in trainer.given_to_metrics], rows
        )
        if spec.example["eval_loss"]:
            _check_eval_loss(spec, model, rounds, metrics["eval_loss"])


def _check_predictions(spec: TrainerSpec, model: Any, name: str, parts: list[Any], rows: list[Any]) -> None:
    batch = collate(rows)
    expected = spec.task.outputs(model, batch)["logits"]
    logits, labels = (
        [row for part in parts for row in _rows_of(getattr(part, each))]
        for each in ("predictions", "label_ids")
    )
    assert len(logits) == len(labels) == len(rows), Complaint(
        "evaluation has the wrong number of rows", f"{len(logits)}, {len(labels)} in {name}, not {len(rows)}"
    )
    for index, row in enumerate(rows):
        length = None if spec.task.target == "class" else len(row["input_ids"])
        found = tensor_difference(logits[index][:length], expected[index][:length], _TOLERANCE)
        assert not found, Complaint("evaluation has the wrong predictions", f"in {name}, row {index} {found}")
        own, wanted = labels[index].flatten().tolist(), batch["labels"][index].flatten().tolist()
        is_same = own[:length] == wanted[:length] and set(own[length or 1 :]) <= {IGNORED}
        assert is_same, Complaint(
            "evaluation has the wrong labels", f"in {name}, row {index} has {own}, not {wanted}"
        )


def _check_eval_loss(
    spec: TrainerSpec, model: Any, rounds: Sequence[Sequence[list[int]]], loss: float
) -> None:
    """The docs do not say how rows of unequal length are weighed, but each must count once."""
    unseen = set(range(len(spec.eval_rows)))
    means = []  # of each batch without its padding: the round, the mean loss, its tokens and its rows
    for number, batches in enumerate(rounds):
        for indices in batches:
            if fresh := sorted(unseen.intersection(indices)):
                unseen.difference_update(fresh)
                batch = collate([spec.eval_rows[index] for index in fresh])
                means.append(
                    (number, spec.task.mean_loss(model, batch).item(), spec.task.count(batch), len(fresh))
                )

    def by_rows(groups: list[list[tuple[int, float, int, int]]]) -> float:
        total = 0.0
        for group in groups:
            mean = sum(mean * tokens for _, mean, tokens, _ in group) / sum(each[2] for each in group)
            total += mean * sum(each[3] for each in group)
        return total / len(spec.eval_rows)

    by_round = [list(group) for _, group in itertools.groupby(means, lambda each: each[0])]
    allowed = [by_rows(groups) for groups in ([means], by_round, [[each] for each in means])]
    assert any(_is_close(loss, each) for each in allowed), Complaint(
        "eval_loss is wrong", f"{loss:.5g}, where the mean over all tokens is {allowed[0]:.5g}"
    )


def _rows_of(values: Any) -> list[Any]:
    """Of an array, or of a list with an array for each batch."""
    return [
        row for each in (values if isinstance(values, list) else [values]) for row in torch.as_tensor(each)
    ]


def _windows(histories: list[History]) -> list[Window]:
    return [list(window) for window in zip(*(history.windows for history in histories), strict=True)]


def _tensors(arrays: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _is_close(got: float, expected: float) -> bool:
    return math.isclose(got, expected, rel_tol=_TOLERANCE, abs_tol=1e-4)  # some releases log four decimals


HUNT = Hunt(
    package="transformers",
    requires=["accelerate"],
    options=OPTIONS,
    run=run,
    preload=PRELOAD,
    warm_up=warm_up,
)
