"""However a search ends, no failure is lost. The runs are made up."""

import itertools

import pytest

from distrepro.hunting.candidates import TriageEnd
from distrepro.hunting.example import Option
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.runner import CannotRun, Stopped
from distrepro.hunting.search import Budget, Search, SearchEnd
from distrepro.hunting.space import Space
from distrepro.hunting.triage import Triage

SPACE = Space({"odd": Option(False, True, chance=1)})


def search_where(*endings):
    """Its runs end as listed, and from then on as the last."""
    following = itertools.chain(endings, itertools.repeat(endings[-1]))

    def run(options, seconds, fixes):
        ending = next(following)
        if not isinstance(ending, str):
            raise ending
        return ExampleOutcome(options, ending)

    return Search(Triage(SPACE, run), lambda: None, lambda findings: None)


@pytest.mark.parametrize("kind", ["silent", "crash", "hang"])
@pytest.mark.parametrize(
    ("runs", "end"),
    [
        (1, TriageEnd.CUT_OFF_CONFIRMING),
        (2, TriageEnd.CUT_OFF_SHRINKING),
        (4, TriageEnd.CUT_OFF_SHRINKING),
        (9, TriageEnd.COMPLETE),
    ],
)
def test_a_failure_is_a_candidate_wherever_the_work_on_it_is_stopped(kind, runs, end):
    search = search_where(*[kind] * runs, Stopped())
    search.run("1", Budget(examples=1), 1)
    assert [(each.failure.kind, each.end) for each in search.findings.candidates] == [(kind, end)]
    assert search.findings.unconfirmed_count == 0


def test_a_failure_is_kept_when_the_ranks_stop_starting():
    search = search_where("silent", CannotRun("too many open files"))
    with pytest.raises(CannotRun):
        search.run("1", Budget(examples=1), 1)
    assert (len(search.findings.candidates), search.findings.end) == (1, SearchEnd.COULD_NOT_GO_ON)


def test_the_one_example_that_was_asked_for_keeps_its_failure_when_interrupted():
    search = search_where("crash", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        search.run_one({})
    assert len(search.findings.candidates) == 1


@pytest.mark.parametrize(
    ("endings", "budget", "end", "unconfirmed", "unfinished"),
    [
        (["passed"], Budget(examples=3), SearchEnd.EXAMPLES_DONE, 0, 0),
        (["passed"], Budget(seconds=0.01), SearchEnd.TIME_UP, 0, 0),
        (["hang", "passed"], Budget(examples=3), SearchEnd.EXAMPLES_DONE, 1, 0),
        (["slow", "passed"], Budget(examples=3), SearchEnd.EXAMPLES_DONE, 0, 1),
        (["passed", Stopped()], Budget(examples=2), SearchEnd.OVERTIME_UP, 0, 1),
    ],
)
def test_each_way_of_ending_is_told_from_the_others(endings, budget, end, unconfirmed, unfinished):
    search = search_where(*endings)
    search.run("1", budget, 1)
    found = search.findings
    assert (found.end, found.unconfirmed_count, found.unfinished_count) == (end, unconfirmed, unfinished)
    assert not found.candidates
