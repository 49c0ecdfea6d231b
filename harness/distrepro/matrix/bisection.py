"""Finds the commit at which a verdict changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from distrepro.environments.sources.repository import Commit, Repository
from distrepro.environments.targets import Target
from distrepro.errors import UserError
from distrepro.matrix.jobs import Selection
from distrepro.matrix.scheduler import Scheduler
from distrepro.results.model import Result
from distrepro.text import one_line

MAX_COMMITS = 50_000
MAX_UNDECIDED_IN_A_ROW = 25


@dataclass(frozen=True)
class Bisection:
    first_changed: list[Commit]  # several where inconclusive commits hide which; oldest first
    before: Result  # the two ends of the stretch that holds them
    after: Result
    results: list[Result]  # of every commit that was tried, in that order
    finished: bool  # false where it gave up with commits still untried


def bisect(scheduler: Scheduler, ends: Sequence[Commit], selection: Selection) -> Bisection:
    """The ends may come in either order, and from different branches."""
    one, other = ends
    repository = one.repository
    if one.hash == other.hash:
        raise UserError(f"--from and --to are the same commit, {one.hash[:10]}")
    base = repository.merge_base(one.hash, other.hash)
    if base is None:
        raise UserError(
            "--from and --to have no history in common; in a shallow clone, run `git fetch --unshallow`"
        )
    if max(repository.count(base, end.hash) for end in ends) > MAX_COMMITS:
        raise UserError(f"the ends are more than the limit of {MAX_COMMITS:,} commits apart")
    jobs = [job for end in ends for job in selection.jobs(Target(selection.package, commit=end))]
    results, subjects = scheduler.run(jobs, counted=False), selection.subjects
    at_ends = _differing(results[: len(subjects)], results[len(subjects) :])
    changing = replace(selection, subjects=[each for each in subjects if each.id == at_ends[0].case])
    return _Search(scheduler, changing, repository, at_ends).between(one.hash, other.hash, base)


def _differing(at_one: Sequence[Result], at_other: Sequence[Result]) -> tuple[Result, Result]:
    pairs = list(zip(at_one, at_other, strict=True))
    decided = [pair for pair in pairs if all(result.verdict != "inconclusive" for result in pair)]
    differing = [(one, other) for one, other in decided if one.verdict != other.verdict]
    if len(differing) == 1:
        return differing[0]
    if differing:
        names = ", ".join(one.case for one, _ in differing)
        raise UserError(f"the verdicts of several cases change: {names}. Choose one with --case.")
    for pair in pairs:
        for option, result in zip(("--from", "--to"), pair, strict=True):
            if result.verdict == "inconclusive":
                raise UserError(
                    f"{one_line(result.case)} is inconclusive at {option} ({result.commit[:10]}), so choose "
                    f"another end or add what it needs with --with: {result.detail}"
                )
    verdicts = ", ".join(f"{one_line(one.case)} is {one.verdict}" for one, _ in decided)
    raise UserError(f"both ends have the same verdict ({verdicts}): choose ends on either side of the change")


class _Search:
    def __init__(
        self, scheduler: Scheduler, selection: Selection, repository: Repository, ends: Sequence[Result]
    ) -> None:
        self._scheduler, self._selection, self._repository = scheduler, selection, repository
        self._results = {result.commit: result for result in ends}
        # Where the bug comes or goes, `absent` and `not-affected` are one side.
        self._telling = "affected" if any(end.verdict == "affected" for end in ends) else "absent"

    def between(self, one: str, other: str, base: str) -> Bisection:
        if self._side(base) is None:
            raise UserError(
                f"the ends are on different branches, and {base[:10]}, where those part, is inconclusive: "
                "choose two ends on one branch"
            )
        new = one if self._side(one) != self._side(base) else other
        suspects, finished = self._narrow(base, new)
        first_changed = [Commit(self._repository, commit) for commit in suspects]
        return Bisection(
            first_changed, self._results[base], self._results[new], [*self._results.values()], finished
        )

    def _narrow(self, old: str, new: str) -> tuple[list[str], bool]:
        history = self._repository.history(old, new)
        places = {commit: place for place, commit in enumerate(history)}
        changed, unchanged = new, [old]
        undecided: set[str] = set()
        in_a_row = 0

        def worth(commit: str) -> int:
            """Inconclusive commits come in stretches, so one that is near them tells little."""
            return min([ruled_out[commit], *(abs(places[commit] - places[each]) for each in undecided)])

        while True:
            ruled_out = self._repository.suspects(changed, unchanged)
            suspects = [each for each in history if each in ruled_out]  # oldest first
            untried = [each for each in suspects if each != changed and each not in undecided]
            if not untried or in_a_row == MAX_UNDECIDED_IN_A_ROW:
                break
            self._scheduler.note(f"{len(suspects)} commits left")
            commit = max(untried, key=worth)
            side = self._side(commit)
            in_a_row = in_a_row + 1 if side is None else 0
            if side is None:
                undecided.add(commit)
            elif side == self._side(new):
                changed = commit
            else:
                unchanged.append(commit)
        if untried:
            return suspects, False
        found, finished = [], True
        for suspect in suspects:
            brought = [parent for parent in history[suspect] if parent not in history]
            inner, complete = self._within_merge(suspect, brought, old, new)
            found += inner
            finished &= complete
        return found, finished

    def _within_merge(self, merge: str, parents: Sequence[str], old: str, new: str) -> tuple[list[str], bool]:
        """A branch that began before `old` is searched only if the change was made on it.

        It may lack the bug merely because it is older than the bug.
        """
        for parent in parents:
            base = self._repository.merge_base(parent, old)
            if base in (None, parent) or self._side(parent) != self._side(new):
                continue
            if self._side(base) == self._side(old):
                inner, finished = self._narrow(base, parent)
                return inner if self._side(merge) is not None else [*inner, merge], finished
        return [merge], True

    def _side(self, commit: str) -> bool | None:
        if commit not in self._results:
            target = Target(self._selection.package, commit=Commit(self._repository, commit))
            (self._results[commit],) = self._scheduler.run(self._selection.jobs(target), counted=False)
        verdict = self._results[commit].verdict
        return None if verdict == "inconclusive" else verdict == self._telling
