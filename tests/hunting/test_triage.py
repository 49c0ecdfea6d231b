"""A case is named only for a failure that comes and goes with its fix."""

import random
from types import SimpleNamespace

import pytest

from distrepro.hunting.example import Option
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.space import Space
from distrepro.hunting.triage import HANG_SECONDS, Triage

CASES = [SimpleNamespace(id=name, fix="own") for name in ("first", "second", "third")]
FAILURE = ExampleOutcome({}, "silent")


def case_named_where(passes):
    def run(options, seconds, fixes):
        return ExampleOutcome(options, "passed") if passes({case.id for case in fixes}) else FAILURE

    return Triage(None, run, CASES).explained(FAILURE).known


@pytest.mark.parametrize(
    ("mending", "named"), [({"second"}, "second"), ({"second", "third"}, "second"), (set(), None)]
)
def test_the_first_case_whose_fix_mends_it_is_named(mending, named):
    assert case_named_where(lambda applied: applied & mending) == named


def test_no_case_is_named_for_a_failure_that_happens_to_stop():
    runs = iter([False, False])
    assert case_named_where(lambda applied: next(runs, True)) is None


def test_a_race_is_hardly_ever_blamed_on_a_case():
    chance = random.Random(0)
    named = [case_named_where(lambda applied: chance.random() < 0.5) for _ in range(1000)]
    assert len(list(filter(None, named))) < 10


def test_a_hang_is_not_shrunk_to_an_example_that_is_only_slow():
    def run(options, seconds, fixes):
        hangs = options.get("stuck") or seconds <= HANG_SECONDS
        return ExampleOutcome(options, "hang" if hangs else "passed", read=frozenset(["stuck"]))

    triage = Triage(Space({"stuck": Option(False, True)}), run)
    assert triage.candidate(ExampleOutcome({"stuck": True}, "hang"), []).failure.options == {"stuck": True}
