import json
import os

import pytest

from distrepro.hunting.example import Complaint
from distrepro.hunting.faults import Origin, classify
from distrepro.hunting.outcomes import outcome_of
from distrepro.installation.runner import TaskRun
from distrepro.ranks.supervisor.diagnosis import Cause

# The standard library's json stands for a framework, and this folder for the hunts'.
PLACES = {"json": [os.path.dirname(json.__file__)]}


def classified(action, refusals=""):
    with pytest.raises(BaseException) as raised:  # noqa: PT011
        action()
    return classify(raised.value, [os.path.dirname(__file__)], PLACES, refusals)


def fail(error, cause=None):
    raise error from cause


def test_an_assertion_of_the_hunts_is_silent_whatever_it_says():
    error = AssertionError(Complaint("unsupported: weights", "1, expected 2"))
    kind, origin = classified(lambda: fail(error), "unsupported")
    assert (kind, origin) == ("silent", Origin("complaint", "unsupported: weights"))


def test_plain_assertions_are_grouped_by_their_line_and_not_by_their_words():
    def elsewhere():
        raise AssertionError("1 is wrong")

    first, second = (classified(lambda n=n: fail(AssertionError(f"{n} is wrong"))) for n in (1, 2))
    assert first == second != classified(elsewhere)


def test_crashes_of_one_place_have_one_origin_whatever_their_figures():
    kind, origin = classified(lambda: json.loads("[1, 2"))
    assert (kind, origin) == classified(lambda: json.loads("[1, 2, 3, 4"))
    assert (kind, origin.site.partition(":")[0]) == ("crash", "json/decoder.py")


def test_no_group_depends_on_the_wording_of_a_cause():
    def origins(words):
        causes = [
            Cause("hang", words),
            Cause("mismatch", words),
            Cause("mismatch", words, site="a.py:1"),
            *(Cause("race", words, site=site) for site in ("a.py:1", "a.py:2")),
            *(Cause("died", words, rank=0, site="a.py:1", exit_code=code) for code in (-6, -11, 1, 2)),
            Cause("died", words, rank=0, site="a.py:2", exit_code=-6),
        ]
        return [outcome_of({}, TaskRun([cause])).origin for cause in causes]

    assert origins("some words") == origins("mismatch: others at b.py:3")
    assert len(set(origins(""))) == 10


def test_a_refusal_is_seen_through_a_wrapper():
    assert classified(lambda: fail(RuntimeError("failed"), NotImplementedError()))[0] == "refused"
    assert classified(lambda: json.dumps(object()), "not JSON serializable")[0] == "refused"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Cannot use ReduceOp.AVG with Gloo", "needs a GPU"),
        ("Backend gloo does not support allgather_into_tensor_coalesced", "needs a GPU"),
        ("ProcessGroupGloo::allgather: invalid tensor size at index 0", "crash"),
    ],
)
def test_what_gloo_lacks_is_no_crash_but_a_wrong_call_of_it_is(message, kind):
    assert classified(lambda: fail(RuntimeError(message)))[0] == kind


def test_a_mistake_that_never_entered_the_framework_is_not_blamed_on_it():
    assert classified(lambda: json.no_such_function())[0] == "unfit"
    assert classified(lambda: json.loads())[0] == "unfit"
