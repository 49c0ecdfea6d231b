"""Are gradients clipped only once they are averaged, and unscaled?"""

from collections.abc import Iterator

from distrepro.grouping import grouped
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import differ
from distrepro.vetting.recording import Experiments, Recording

KIND = "clip-before-sync"


def judge(run: Recording, again: Experiments) -> Iterator[Judgement]:
    clips = list(zip(*(_with_next_step(run, rank) for rank in run.ranks), strict=False))
    comparable = [
        each
        for each in clips
        if each[0][0].gradients is not None and not differ(step.applied for _, step in each)
    ]
    if not clips:
        yield from not_checked("the script does not clip with torch's functions", KIND)
    elif not comparable:
        yield from not_checked("the gradients are sharded, or never become equal", KIND)
    for line, own in grouped(comparable, lambda each: each[0][0].line).items():
        if early := sum(differ(clip.gradients for clip, _ in each) for each in own):
            yield Finding(
                KIND,
                "mistake",
                line,
                f"In {early} of {len(own)} calls, the ranks' gradients differ as they are clipped, and are "
                "equal by the step. So each rank's part is clipped, and not their mean.",
                "Clip once for each step: after the last micro-batch, and after the gradients are averaged.",
            )
        else:
            yield from passed(KIND)
    for clip in run.of(notes.Clipped):
        if clip.loss_scale > 64 * max(clip.limit, 1):  # or the script has scaled its limit too
            yield Finding(
                "grad-scale",
                "mistake",
                clip.line,
                f"The gradients are clipped to {clip.limit:g} while the GradScaler's factor of "
                f"{clip.loss_scale:,.0f} is still on them, and divided by it afterwards.",
                "Call `scaler.unscale_(optimizer)` before clipping.",
            )


def _with_next_step(run: Recording, rank: int) -> Iterator[tuple[notes.Clipped, notes.Step]]:
    waiting: list[notes.Clipped] = []
    for note in run.said[rank]:
        if isinstance(note, notes.Clipped):
            waiting.append(note)
        elif isinstance(note, notes.Step):
            yield from ((clip, note) for clip in waiting)
            waiting = []
