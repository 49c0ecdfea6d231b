"""A known bug is named only if a failure comes and goes with its fix, or has its trigger and symptom."""

import random
from types import SimpleNamespace

import pytest

from distrepro.hunting.example import Option
from distrepro.hunting.faults import Origin
from distrepro.hunting.known.leads import Lead
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.space import Space
from distrepro.hunting.triage import HANG_SECONDS, Triage

SPACE = Space({"stage": Option(0, 1, 2, main=True), "tied": Option(False, True), "rows": Option(1, 2, 3)})
FAILURE = ExampleOutcome({}, "silent")
WEIGHTS, NORM = Origin("complaint", "the weights are wrong"), Origin("complaint", "the norm is wrong")


def case(name, fix="own", kind="silent", symptom="its own words"):
    return SimpleNamespace(id=name, fix=fix, case=SimpleNamespace(kind=kind, symptom=symptom))


CASES = [case(name) for name in ("first", "second", "third", "fourth", "fifth")]


def cases_named_where(passes):
    def run(options, seconds, fixes):
        return ExampleOutcome(options, "passed") if passes({case.id for case in fixes}) else FAILURE

    return Triage(SPACE, run, CASES).explained(FAILURE).cases


@pytest.mark.parametrize(
    ("mending", "named"), [({"second"}, ["second"]), ({"second", "fifth"}, ["second"]), (set(), [])]
)
def test_the_first_case_whose_fix_mends_it_is_named(mending, named):
    assert cases_named_where(lambda applied: applied & mending) == named


@pytest.mark.parametrize("needed", [["first", "second"], ["second", "fifth"], ["first", "third", "fourth"]])
def test_cases_whose_fixes_mend_it_only_together_are_all_named(needed):
    assert cases_named_where(lambda applied: applied.issuperset(needed)) == needed


def test_no_case_is_named_for_a_failure_that_happens_to_stop():
    runs = iter([False, False])
    assert cases_named_where(lambda applied: next(runs, True)) == []


def test_a_race_is_hardly_ever_blamed_on_a_case():
    chance = random.Random(0)
    named = [cases_named_where(lambda applied: chance.random() < 0.5) for _ in range(1000)]
    assert len(list(filter(None, named))) < 10


def known_as(options, origin=WEIGHTS, cases=(), lead_fails=True, **fields):
    """The lead's own example has stage 1 and tied weights, and gives wrong weights."""
    example, needs = {"stage": 1, "tied": True, "rows": 3}, {"stage": [1, 2], "tied": []}
    lead = Lead(id="toy/tied", what="-", release="1", example=example, needs=needs, **fields)
    failure = ExampleOutcome(options, "silent", origin)

    def run(given, seconds, fixes):
        own = ExampleOutcome(given, "silent", WEIGHTS) if lead_fails else ExampleOutcome(given, "passed")
        return own if given == example else failure

    return [each.id for each in Triage(SPACE, run, cases, leads=[lead]).explained(failure).known]


TIED = {"stage": 2, "tied": True}


@pytest.mark.parametrize(
    ("options", "others", "expected"),
    [
        (TIED, {}, ["toy/tied"]),
        ({"stage": 0, "tied": True}, {}, []),
        ({"stage": 2, "rows": 2}, {}, []),
        (TIED, {"origin": NORM}, []),
        (TIED, {"origin": NORM, "fails": "norm is"}, ["toy/tied"]),
        (TIED, {"lead_fails": False}, []),  # this release has mended it, so the failure is another bug's
        (TIED, {"lead_fails": False, "fails": "weights"}, []),
        (TIED, {"lead_fails": False, "fails": "weights", "sometimes": True}, ["toy/tied"]),
        (TIED, {"case": "toy-1", "cases": [case("toy-1", fix=None)]}, ["toy-1"]),
        (TIED, {"case": "toy-1", "cases": [case("toy-1")]}, []),  # its fix leaves this failure
    ],
)
def test_a_bug_without_a_fix_is_known_by_its_trigger_and_its_symptom(options, others, expected):
    assert known_as(options, **others) == expected


@pytest.mark.parametrize(("after", "expected"), [(WEIGHTS, ["toy-1"]), (Origin("error", "IndexError"), [])])
def test_a_crash_is_its_cases_if_the_fix_removes_that_error_and_another_failure_follows(after, expected):
    crash = ExampleOutcome({}, "crash", Origin("error", "IndexError"), facts="IndexError: fragment")

    def run(options, seconds, fixes):
        return ExampleOutcome({}, "silent" if after == WEIGHTS else "crash", after) if fixes else crash

    cases = [case("toy-1", kind="crash", symptom="IndexError: frag")]
    assert Triage(SPACE, run, cases).explained(crash).cases == expected


@pytest.mark.parametrize(("options", "expected"), [({"tied": True}, ["toy-1"]), ({}, [])])
def test_a_crash_that_the_hunt_has_an_entry_for_needs_that_entrys_trigger(options, expected):
    def run(options, seconds, fixes):
        return ExampleOutcome(options, "crash", Origin("error", "IndexError"), facts="IndexError: fragment")

    cases = [case("toy-1", fix=None, kind="crash", symptom="IndexError: frag")]
    entry = Lead(what="", release="1", example={"tied": True}, needs={"tied": []}, case="toy-1")
    assert Triage(SPACE, run, cases, leads=[entry]).explained(run(options, 0, ())).cases == expected


def test_a_hang_is_not_shrunk_to_an_example_that_is_only_slow():
    def run(options, seconds, fixes):
        hangs = options.get("stuck") or seconds <= HANG_SECONDS
        return ExampleOutcome(options, "hang" if hangs else "passed", read=frozenset(["stuck"]))

    triage = Triage(Space({"stuck": Option(False, True)}), run)
    assert triage.candidate(ExampleOutcome({"stuck": True}, "hang"), []).failure.options == {"stuck": True}
