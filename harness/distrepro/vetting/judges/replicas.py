"""Do the ranks' copies of each parameter stay equal?"""

from collections.abc import Iterator
from dataclasses import replace

from distrepro.grouping import grouped
from distrepro.text import count
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import LONG_RUN_SECONDS, differ
from distrepro.vetting.recording import Experiments, Recording

KINDS = ("ddp-bypassed", "not-wrapped", "no-sync-last", "replicas-differ")
_LONGER_RUN = 1100  # steps; local SGD seldom waits longer before it averages
_CAUSES = {
    "bypassed": (
        "ddp-bypassed",
        "The model is wrapped in DDP, but this forward pass does not go through the wrapper.",
        "Call the DDP wrapper itself, not its `.module` or the model from before wrapping.",
    ),
    "no_sync": (
        "no-sync-last",
        "The last forward pass before the step runs under `no_sync()`, so no gradient is ever averaged.",
        "Run the forward and backward pass of each step's last micro-batch outside `no_sync()`.",
    ),
    "unwrapped": (
        "not-wrapped",
        "They are in no DDP or FSDP wrapper, and nothing else averages their gradients.",
        "Wrap every trained module in DDP or FSDP, or pass it to `accelerator.prepare`, once all its "
        "trained parameters exist.",
    ),
    "other start": (
        "not-wrapped",
        "Their gradients are averaged, but the ranks start from different weights.",
        "Broadcast the weights from rank 0 before training, or wrap the model in DDP, which does so.",
    ),
    "other rate": (
        "replicas-differ",
        "The ranks step with different learning rates.",
        "Step the scheduler on every rank, and give it a metric that is reduced over all of them.",
    ),
    "averaged": (
        "replicas-differ",
        "Their gradients are averaged, so something changes the gradients or the weights on some ranks only.",
        "Make every change to the weights, the gradients and the optimizer in the same way on all ranks.",
    ),
}


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    if not (optimizers := [each for each in run.of(notes.Trained) if len(run.weights(each.optimizer)) > 1]):
        yield from not_checked("the ranks did not all finish a step", *KINDS)
    for trained in optimizers:
        yield from _judge_optimizer(run, again, trained)


def _judge_optimizer(run: Recording, again: Experiments, trained: notes.Trained) -> Iterator[Judgement]:
    steps, weights = run.steps(trained.optimizer), run.weights(trained.optimizer)
    drifting = _drifting(run, trained.optimizer)
    is_in_ddp = any(sync != "unwrapped" for sync in steps[0][0].sync)
    if differ(len(each.replicated) for each in weights[0]) or (
        drifting and run.is_model_parallel and not is_in_ddp
    ):
        yield from not_checked("the ranks compute parts of one model", *KINDS)
    elif drifting:
        yield from _explain(run, again, trained, drifting)
    elif not any(each.local_norm for step in steps for each in step):
        yield from not_checked("the gradient is exactly zero, so the replicas would be equal anyway", *KINDS)
    elif not any(differ(each.local_sum for each in step) for step in steps):
        yield from not_checked(
            "all ranks compute the same gradient, so the replicas would be equal anyway", *KINDS
        )
    elif all(each is None for each in weights[0][0].replicated):
        yield from not_checked("every parameter is sharded, and so has no replicas", *KINDS)
    else:
        yield from passed(*KINDS)


def _drifting(run: Recording, optimizer: int) -> dict[int, int]:
    """The parameters that differ and never meet again, each with the steps after which it first did."""
    first: dict[int, int] = {}
    healed = set()
    for number, weights in enumerate(run.weights(optimizer)):
        for index, hashes in enumerate(zip(*(each.replicated for each in weights), strict=False)):
            if differ(hashes):
                first.setdefault(index, number)
            elif index in first:
                healed.add(index)
    # After its last step a script may well load the best weights on one rank.
    steps = max(len(run.steps(optimizer)), 2)
    return {index: number for index, number in first.items() if index not in healed and number < steps}


def _explain(
    run: Recording, again: Experiments, trained: notes.Trained, drifting: dict[int, int]
) -> Iterator[Judgement]:
    plan = replace(run.plan, steps=_LONGER_RUN, epoch_steps=0, seconds=LONG_RUN_SECONDS, reads_data=False)
    longer = again(plan, "running it for longer, to see whether the replicas meet again")
    made = len(longer.steps(trained.optimizer))
    if made >= run.step_count and not _drifting(longer, trained.optimizer).keys() & drifting.keys():
        yield from passed(*KINDS)
        return
    total = len(run.weights(trained.optimizer)[0][0].replicated)
    yield from passed(*KINDS)  # a mistake below outweighs this for its own kind
    for cause, indices in grouped(
        drifting, lambda index: _cause(run, trained, index, drifting[index])
    ).items():
        kind, why, remedy = _CAUSES[cause]
        first = min(drifting[index] for index in indices)
        names = [trained.parameters[index] for index in indices if index < len(trained.parameters)]
        seen = (
            f"{len(indices)} of {count(total, 'trained parameter')}, such as "
            f"{next(iter(names), 'a later one')}, differ between the ranks "
            f"{f'after step {first}' if first else 'from the start'}, and still do after step "
            f"{max(made, run.step_count)}."
        )
        line = _line(run, trained, cause)
        if cause == "unwrapped" and (run.exchanges or (not first and len(indices) < total)):
            doubt = "That is right for a shard or for a layer of the rank's own, and wrong otherwise."
            yield Finding(kind, "note", line, f"{seen} {doubt}", remedy)
        else:
            yield Finding(kind, "mistake", line, f"{seen} {why}", remedy)


def _cause(run: Recording, trained: notes.Trained, index: int, first: int) -> str:
    steps = run.steps(trained.optimizer)
    step = steps[min(max(first - 1, 0), len(steps) - 1)]
    syncs = {each.sync[index] for each in step if index < len(each.sync)}
    gradients = [each.synced[index][0] for each in step if index < len(each.synced)]
    is_averaged = syncs == {"averaged"} or (gradients and not differ(gradients)) or step[0].factor
    if not is_averaged:
        return min(syncs - {"averaged"}, default="unwrapped")
    if differ(each.rate for each in step):
        return "other rate"
    return "other start" if not first and syncs == {"unwrapped"} else "averaged"


def _line(run: Recording, trained: notes.Trained, cause: str) -> str:
    step = run.steps(trained.optimizer)[0][0]
    if cause == "bypassed":
        return next((each.line for each in run.of(notes.Forward) if each.trains), step.line)
    if cause == "no_sync":
        return step.sync_lines.get(cause, step.line)
    return trained.line if cause in ("unwrapped", "other start") else step.line
