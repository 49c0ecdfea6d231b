"""Which of the catalogue's bugs does the script hit? It does if that bug's patch changes what it computes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from distrepro.text import one_line
from distrepro.versions import parse_version
from distrepro.vetting import notes
from distrepro.vetting.findings import Finding, Judgement, not_checked, passed
from distrepro.vetting.judges.common import why_not
from distrepro.vetting.judges.printed import difference
from distrepro.vetting.recording import Experiments, Recording

KIND = "known-bug"
_TOLERANCE = 1e-3  # a patch may add numbers up in another order
# These change what is printed even where the script is not harmed, as docs/fixes.md says. They only warn.
_CHANGE_OUTPUT = ("transformers-predict-order",)


@dataclass(frozen=True)
class KnownBug:
    """A case that has a patch."""

    id: str
    package: str
    title: str
    fix_line: str
    modules: Sequence[str]  # parts of torch.distributed, without which a script cannot meet it
    clear: Mapping[str, bool]  # by release: whether a run showed it to be free of the bug
    cure: Callable[[str], str | None]  # the release to move to, from a version that has the bug

    def may_be_in(self, ended: notes.Ended) -> bool:
        version = parse_version(ended.versions.get(self.package))
        is_clear = version is not None and self.clear.get(version.public, False)
        return self.package in ended.versions and not is_clear and set(self.modules) <= set(ended.modules)


def judge(run: Recording, again: Experiments, bugs: Sequence[KnownBug]) -> Iterator[Judgement]:
    ended = next((each for rank in run.ranks for each in run.of(notes.Ended, rank)), None)
    if not ended or run.ending not in ("whole", "stopped", "crashed"):
        yield from not_checked("the run ended early", KIND)
        return
    suspects = [bug for bug in bugs if bug.may_be_in(ended)]
    plan = replace(run.plan, reads_data=False)

    def patched(some: Sequence[KnownBug], anew: bool = False) -> Recording:
        names = some[0].id if len(some) == 1 else f"{len(some)} known bugs"
        fixes = [bug.id for bug in some]
        return again(replace(plan, fixes=fixes), f"running it with our patch for {names}", anew)

    def narrow(some: Sequence[KnownBug], cleans: Sequence[Recording]) -> Iterator[Judgement]:
        found = patched(some)
        if run.ran_through and not found.ran_through and len(some) == 1:
            yield from not_checked(f"with the patch for {some[0].id}, {why_not(found)}", KIND)
        elif len(some) > 1 and (found.ran_through != run.ran_through or _change(cleans, [found])):
            yield from narrow(some[: len(some) // 2], cleans)
            yield from narrow(some[len(some) // 2 :], cleans)
        elif _change(cleans, [found]) and _change(cleans, both := [found, patched(some, anew=True)]):
            # What drifts with the machine's state stays changed once the patch is gone.
            after = again(plan, "running it without that patch", anew=True)
            if _trained_differently(run, after):
                yield from not_checked("two runs of the script differ by themselves", KIND)
            elif change := _change([*cleans, after], both):
                yield _finding(run, some[0], ended.versions[some[0].package], change)

    if suspects and (patched(suspects).ran_through != run.ran_through or _change([run], [patched(suspects)])):
        second = again(plan, "running it again, to see what varies by itself", anew=True)
        if second.ending != run.ending or _trained_differently(run, second):
            yield from not_checked("two runs of the script differ by themselves", KIND)
            return
        yield from (found := list(narrow(suspects, [run, second])))
        if not found and _trained_differently(run, patched(suspects)):
            yield from not_checked("our patches change the training together, but none does alone", KIND)
            return
    yield from (
        passed(KIND) if run.ran_through and run.step_count else not_checked("the run ended early", KIND)
    )


def _change(cleans: Sequence[Recording], patched: Sequence[Recording]) -> str:
    if not cleans[0].ran_through:
        is_cured = all(each.ran_through for each in patched)
        return (
            f"it no longer fails with `{one_line(cleans[0].failure.splitlines()[0], 150)}`"
            if is_cured
            else ""
        )
    changes = [_trained_differently(cleans[0], each) for each in patched]
    if all(changes):
        return changes[0]
    shown = difference([each.output for each in cleans], [each.output for each in patched], _TOLERANCE)
    return f"`{one_line(shown.line, 100)}` gets {shown.after} in place of {shown.before}" if shown else ""


def _trained_differently(run: Recording, other: Recording) -> str:
    for rank in run.ranks:
        for one, two in zip(run.of(notes.Forward, rank), other.of(notes.Forward, rank), strict=False):
            if (
                one.trains
                and one.during is not None
                and _batch_differs(run, other, rank, one.during)
                and one.inputs != two.inputs
            ):
                return f"rank {rank} gets other samples in forward pass {one.number + 1}"
    for trained in run.of(notes.Trained):
        pairs = zip(run.weights(trained.optimizer), other.weights(trained.optimizer), strict=False)
        for step, (ones, twos) in enumerate(pairs):
            for before, after in zip(ones, twos, strict=True):
                size = max(before.moved[0], after.moved[0])
                if any(
                    abs(a - b) > 10 * _TOLERANCE * size
                    for a, b in zip(before.moved, after.moved, strict=True)
                ):
                    return (
                        f"its weights differ after step {step}: a sample of them has moved by "
                        f"{after.moved[0]:.4g} in norm and {after.moved[1]:.4g} in sum, in place of "
                        f"{before.moved[0]:.4g} and {before.moved[1]:.4g}"
                    )
    return ""


def _batch_differs(run: Recording, other: Recording, rank: int, number: int) -> bool:
    if number >= len(other.passes[rank]):
        return True
    ones, twos = (each.passes[rank][number].batches for each in (run, other))
    return any(one.content != two.content for one, two in zip(ones, twos, strict=False))


def _finding(run: Recording, bug: KnownBug, version: str, change: str) -> Finding:
    cure = bug.cure(version)
    upgrade = f"Upgrade {bug.package} to {cure}, or put" if cure else "No release is known to cure it. Put"
    lines = (
        note.line for note in run.said[0] if isinstance(note, notes.Step | notes.Forward | notes.Collective)
    )
    return Finding(
        KIND,
        "warning" if bug.id in _CHANGE_OUTPUT else "mistake",
        next((each.line for each in run.of(notes.Step)), None) or next(lines, ""),
        f"The script hits {bug.id} in {bug.package} {version}: {bug.title}. With our patch for it, {change}.",
        f"{upgrade} this at the top of the script: {bug.fix_line}",
        bug.id,
    )
