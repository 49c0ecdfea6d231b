import functools

import pytest

from distrepro.hunting.candidates import Candidate, TriageEnd, in_order, with_candidate
from distrepro.hunting.faults import Origin
from distrepro.hunting.outcomes import ExampleOutcome

UNSHRUNK = TriageEnd.CUT_OFF_SHRINKING


def found(kind="silent", cause="weights", known=None, end=TriageEnd.COMPLETE, **options):
    return Candidate(
        ExampleOutcome(options, kind, Origin("complaint", cause)), known=(known,) if known else (), end=end
    )


def grouped(*candidates):
    return functools.reduce(with_candidate, candidates, [])


@pytest.mark.parametrize(
    ("first", "second", "groups"),
    [
        (found(stage=1, tied=True), found(stage=2, tied=True), 1),
        (found(stage=1, tied=True), found(stage=1, tied=True, rows=3), 1),
        (found(stage=1, tied=True), found(stage=1, frozen=True), 2),
        (found(stage=1, tied=True), found(stage=2, tied=True, cause="norm"), 2),
        (found(layout="strided"), found(layout="packed"), 2),
        (found("crash", stage=1, tied=True), found("crash", stage=2, frozen=True), 1),
        (found("crash", "at a.py:1", tied=True), found("crash", "at a.py:2", tied=True), 2),
        (found(known="toy-1", tied=True), found("crash", known="toy-1", frozen=True), 1),
        (found("hang", end=UNSHRUNK, tied=True), found("hang", end=UNSHRUNK, frozen=True), 1),
        (found(end=UNSHRUNK, tied=True), found(cause="norm", end=UNSHRUNK, frozen=True), 2),
        # A known bug must not hide one that its fix leaves.
        (found(known="toy-1", stage=1, tied=True), found(stage=2, tied=True), 2),
        (found(known="toy-1", stage=1, tied=True), found(known="toy-2", stage=2, tied=True), 2),
    ],
)
def test_grouping(first, second, groups):
    assert len(grouped(first, second)) == len(grouped(second, first)) == groups


def test_a_group_keeps_each_trigger_and_is_led_by_its_worst():
    (group,) = grouped(found("crash", known="toy-1", a=1), found(known="toy-1", b=1, c=1))
    assert (group.failure.kind, group.examples) == ("silent", 2)
    assert [each.options for each in group.similar] == [{"a": 1}]


def test_new_ones_come_first_and_among_them_the_silent():
    listed = [found("crash", known="toy-2"), found(known="toy-1"), found("hang"), found("crash"), found()]
    assert in_order(listed) == listed[::-1]
