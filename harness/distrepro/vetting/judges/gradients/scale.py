"""Is the gradient that the optimizer gets the mean over all the step's samples?"""

from collections.abc import Collection, Iterable, Iterator

from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ, is_near, on_one_rank, why_not
from distrepro.vetting.judges.gradients import token_weights
from distrepro.vetting.judges.gradients.losses import Scale, batches_per_step, scales
from distrepro.vetting.notes import Term
from distrepro.vetting.recording import Experiments, Recording

KIND = "grad-scale"
_ADAM = " Under Adam, a constant factor matters mostly through clipping and `eps`."


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    optimizers = [each for each in run.of(notes.Trained) if run.steps(each.optimizer)]
    if not optimizers or run.is_model_parallel:
        reason = (
            "the ranks compute parts of one model" if optimizers else "the ranks did not all finish a step"
        )
        yield from not_checked(reason, KIND, token_weights.KIND)
        return
    for trained in optimizers:
        yield from token_weights.judge(run, trained.optimizer)
        yield from _scale(run, again, trained)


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
    alone = next(
        (each for each in scales(one, trained.optimizer) if _is_one_loss(each.term, main.term)), None
    )
    if not alone:
        yield from not_checked(f"its scale is {main.value:.3g}, and on one rank {why_not(one)}", KIND)
        return
    effect = _ADAM if "Adam" in trained.name else ""
    ratio = main.value / alone.value
    if any(_follows_accumulation(main, alone, power) for power in (1, -1)):
        yield _of_accumulation(run, trained, main, alone, effect)
    elif any(is_near(ratio, ranks**power, 0.15) for power in (1, -1, 2, -2)):
        yield _of_ranks(run, one, trained, main, alone, effect)
    elif is_near(ratio, 1, 0.15):
        yield from passed(KIND)
    else:
        yield from not_checked(f"its scale is {main.value:.3g}, and {alone.value:.3g} on one rank", KIND)


def _is_one_loss(one: Term, other: Term) -> bool:
    return (one.line, one.number) == (other.line, other.number)


def _follows_accumulation(scale: Scale, alone: Scale, power: int) -> bool:
    follows = all(is_near(each.value, each.micro_batches**power) for each in (scale, alone))
    return follows and scale.is_exact and scale.micro_batches > 1


def _of_accumulation(
    run: Recording, trained: notes.Trained, scale: Scale, alone: Scale, effect: str
) -> Finding:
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
    elif is_large and is_near(alone.term.weight, batches * alone.term.lowest):
        doubt = f"The loss is divided by {batches}, so the factor may be meant, as in distillation."
    elif is_large and _may_be_several_losses(run, trained.optimizer, scale):
        doubt = "That is right if they are losses of their own, such as of several tasks or views of a batch."
    else:
        return Finding(KIND, "mistake", scale.term.line, detail + effect, remedy)
    return Finding(KIND, "note", scale.term.line, f"{detail} {doubt}", remedy)


def _may_be_several_losses(run: Recording, optimizer: int, scale: Scale) -> bool:
    """Micro-batches are one loader's next batches or the parts of one, and are all treated alike."""
    steps = [
        [term for each in ranks[0].terms if (term := Term(*each)).number == scale.term.number]
        for ranks in run.steps(optimizer)
    ]
    heads = {tuple(term.reached for term in step) for step in steps}
    inputs = (
        {tuple(each.rows) for each in forwards if each.trains}
        for forwards in run.by_step(notes.Forward, optimizer)
    )
    if (
        (len(heads) == 1 and len(set(*heads)) > 1)  # the experts of a mixture would vary from step to step
        or _is_one_for_each_step(inputs)
        or _is_one_for_each_step({term.target for term in step} for step in steps)
    ):
        return True
    if not (fed := batches_per_step(run, optimizer)):  # a GAN's real and fake samples
        return scale.micro_batches == 2 and scale.term.function.startswith("binary")
    return fed < scale.micro_batches and not any(each.trains and each.is_sliced for each in run.passes[0])


def _is_one_for_each_step(steps: Iterable[Collection[object]]) -> bool:
    """What never changes is only made-up data."""
    later = list(steps)[1:]  # a trial pass may come before the first step
    return bool(later) and all(len(each) == 1 for each in later) and differ(later)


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
