"""Is the gradient that the optimizer gets the mean over all the step's samples?

A step's gradient is `factor` times the sum of the ranks' own. A term of the loss then has the scale `factor`
times the sum of its weights over ranks and micro-batches, which is 1 for a true mean.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, median_high

from distrepro.grouping import grouped
from distrepro.vetting import notes
from distrepro.vetting.findings import Check, Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import is_near, on_one_rank, why_not
from distrepro.vetting.notes import Step, Term
from distrepro.vetting.recording import Experiments, Recording

KIND = "grad-scale"
_ADAM = " Under Adam, a constant factor matters mostly through clipping and `eps`."


@dataclass(frozen=True)
class Scale:
    value: float
    term: Term
    micro_batches: int

    @property
    def is_exact(self) -> bool:
        """Of a sum that is written by hand, it is not known what counts as a sample."""
        return bool(self.term.function) or self.term.is_mean


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    optimizers = [each for each in run.of(notes.Trained) if run.steps(each.optimizer)]
    if not optimizers or run.is_model_parallel:
        reason = (
            "the ranks compute parts of one model" if optimizers else "the ranks did not all finish a step"
        )
        yield from not_checked(reason, KIND, "mean-of-means")
        return
    for trained in optimizers:
        yield from _mean_of_means(run.steps(trained.optimizer))
        yield from _scale(run, again, trained)


def _terms(step: Sequence[Step]) -> dict[str, list[Term]]:
    return grouped((Term(*term) for own in step for term in own.terms), lambda term: term.key)


def _factor(step: Sequence[Step]) -> float | None:
    """A gradient that several ranks hold counts once, and the shards of one add up."""
    if step[0].factor:
        return step[0].factor
    by_parameter = [set(map(tuple, held)) for held in zip(*(own.synced for own in step), strict=False)]
    if any(len(held) > 1 and not is_shard for held in by_parameter for _, _, is_shard in held):
        return None  # the ranks' gradients have not been put together
    synced = sum(total for held in by_parameter for _, total, _ in held)
    local, size = sum(own.local_sum for own in step), sum(own.local_norm for own in step)
    return synced / local if abs(local) > 0.02 * size > 0 else None  # else rounding decides it


def scales(run: Recording, optimizer: int) -> list[Scale]:
    """Of the terms whose scale is the same in most steps. The last of an epoch may be short."""
    steps = [(step, factor) for step in run.steps(optimizer) if (factor := _factor(step))]
    found = []
    for step, factor in steps:
        for terms in _terms(step).values():
            total = sum(term.weight * (1 if term.is_mean else term.counted) for term in terms)
            found.append(Scale(factor * total, terms[0], len(terms) // len(step)))
    steady = []
    for own in grouped(found, lambda scale: scale.term.key).values():
        term = own[0].term
        tolerance = 0.03 if term.is_mean or (term.counted == term.size and own[0].is_exact) else 0.15
        best = max(
            ([each for each in own if is_near(each.value, one.value, tolerance)] for one in own), key=len
        )
        if len(best) >= max(2, 0.6 * len(own)) and best[0].value > 0:
            steady.append(
                Scale(
                    median(each.value for each in best),
                    best[0].term,
                    max(each.micro_batches for each in best),
                )
            )
    return sorted(steady, key=lambda scale: -scale.value)


def _scale(run: Recording, again: Experiments, trained: notes.Trained) -> Iterator[Judgement]:
    found, ranks = scales(run, trained.optimizer), len(run.ranks)
    steps = run.steps(trained.optimizer)
    if not found:
        is_zero = not any(own.local_norm for step in steps for own in step)
        reason = "the gradient is exactly zero" if is_zero else "no steady scale could be measured"
        yield from not_checked(reason, KIND)
        return
    exact = [each.value for each in found if each.is_exact]
    if any(is_near(value, 1) for value in (*exact, sum(exact))):
        yield from passed(KIND)
        return
    main = next((each for each in found if each.term.function), found[0])
    one = on_one_rank(run, again)
    alone = next((each for each in scales(one, trained.optimizer) if each.term.key == main.term.key), None)
    if not alone:
        yield from not_checked(f"its scale is {main.value:.3g}, and on one rank {why_not(one)}", KIND)
        return
    effect = _ADAM if "Adam" in trained.name else ""
    ratio = main.value / alone.value
    if any(_follows_accumulation(main, alone, power) for power in (1, -1)):
        yield _of_accumulation(run, trained, main, effect)
    elif any(is_near(ratio, ranks**power, 0.15) for power in (1, -1, 2, -2)):
        yield _of_ranks(run, one, trained, main, alone, effect)
    elif is_near(ratio, 1, 0.15):
        yield from passed(KIND)
    else:
        yield from not_checked(f"its scale is {main.value:.3g}, and {alone.value:.3g} on one rank", KIND)


def _follows_accumulation(scale: Scale, alone: Scale, power: int) -> bool:
    follows = all(is_near(each.value, each.micro_batches**power) for each in (scale, alone))
    return follows and scale.is_exact and scale.micro_batches > 1


def _of_accumulation(run: Recording, trained: notes.Trained, scale: Scale, effect: str) -> Finding:
    batches, is_large = scale.micro_batches, scale.value > 1
    detail = (
        f"The gradient is {scale.value:.3g} times that of the mean loss over a step's {batches} "
        "micro-batches, on one rank too."
    )
    remedy = (
        f"Divide the loss by the {batches} accumulation steps. In a Trainer's `compute_loss`, divide a "
        "summed loss by `num_items_in_batch`."
        if is_large
        else (
            "The loss is divided by the accumulation steps twice. `accelerator.backward`, DeepSpeed, "
            "Trainer and Lightning do it for you."
        )
    )
    if batches == 2 and (not scale.term.function or (scale.term.function == "mse_loss" and not is_large)):
        doubt = "A factor of 2 may also be part of the loss."
    elif is_large and _may_be_several_losses(run, trained.optimizer, scale):
        doubt = "That is right if they are losses of their own, such as of several tasks or views of a batch."
    else:
        return Finding(KIND, "mistake", scale.term.line, detail + effect, remedy)
    return Finding(KIND, "note", scale.term.line, f"{detail} {doubt}", remedy)


def _may_be_several_losses(run: Recording, optimizer: int, scale: Scale) -> bool:
    """Micro-batches are one loader's next batches, or the parts of one."""
    steps: list[Counter[int]] = [Counter()]  # of each, the batches that each pass has given
    for note in run.said[0]:
        if isinstance(note, notes.Batch) and run.passes[0][note.during].trains:
            steps[-1][note.during] += 1
        elif isinstance(note, notes.Step) and note.optimizer == optimizer:
            steps.append(Counter())
    if not (fed := [each for each in steps if each]):  # only a GAN's real and fake samples can be told
        return scale.micro_batches == 2 and scale.term.function.startswith("binary")
    is_sliced = any(run.passes[0][number].is_sliced for number in fed[0])
    return not is_sliced and median_high(max(each.values()) for each in fed) < scale.micro_batches


def _of_ranks(
    run: Recording, one: Recording, trained: notes.Trained, scale: Scale, alone: Scale, effect: str
) -> Finding:
    ratio, line = scale.value / alone.value, scale.term.line
    detail = (
        f"On {len(run.ranks)} ranks the gradient is {ratio:.3g} times as large as on one, for the same loss."
    )
    remedy = (
        "Average the gradients over the ranks: divide their sum by the world size, and do not multiply the "
        "loss by it."
        if ratio > 1
        else (
            "DDP, FSDP and DeepSpeed average over the ranks already. Do not divide by the world size, or "
            "by a global count without multiplying by the world size."
        )
    )
    rates = [max(step[0].rate for step in each.steps(trained.optimizer)[:4]) for each in (run, one)]
    if is_near(rates[0] * ratio, rates[1]) and rates[1]:
        doubt = "The learning rate changes the other way, which makes up for it under SGD."
    elif run.exchanges:
        doubt = "That may be right, since the loss is computed from tensors that are gathered from all ranks."
    elif ratio > 1 and not scale.term.is_mean and alone.value > 1.5:
        doubt = "That is right if the loss is meant as a sum over all the ranks' samples."
    else:
        return Finding(KIND, "mistake", line, detail + effect, remedy)
    return Finding(KIND, "note", line, f"{detail} {doubt}", remedy)


def _mean_of_means(steps: Sequence[Sequence[Step]]) -> Iterator[Judgement]:
    kind = "mean-of-means"
    groups = [
        [term for term in terms if term.counted and term.weight]
        for step in steps
        for terms in _terms(step).values()
        if terms[0].function
    ]
    if not (groups := [terms for terms in groups if terms]):
        yield from not_checked("the loss is written by hand", kind)
        return
    masked = [terms for terms in groups if any(term.counted < term.size for term in terms)]
    worst = max(masked, key=_spread, default=None)
    if worst is None or _spread(worst) < 1.05:
        yield from passed(kind)
        return
    counts = [term.counted for term in worst]
    yield Check(kind, "failed")
    yield Finding(
        kind,
        "warning",
        worst[0].line,
        f"Each batch takes a mean over its own tokens. In one step the batches have from {min(counts)} to "
        f"{max(counts)}, so one token weighs {_spread(worst):.3g} times as much as another.",
        "Sum the loss, divide it by the step's count of tokens over all ranks and micro-batches, and "
        "multiply it by the world size.",
    )


def _spread(terms: Sequence[Term]) -> float:
    weights = [term.weight / (term.counted if term.is_mean else 1) for term in terms]
    return max(weights) / min(weights)
