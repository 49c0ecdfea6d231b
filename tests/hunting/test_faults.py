import json
import os

import pytest

from distrepro.hunting.faults import classify

# The standard library's json stands for a framework, and this folder for the hunts'.
PLACES = {"json": [os.path.dirname(json.__file__)]}


def classified(action, refusals=""):
    with pytest.raises(BaseException) as raised:  # noqa: PT011
        action()
    return classify(raised.value, os.path.dirname(__file__), PLACES, refusals)


def fail(error, cause=None):
    raise error from cause


def test_an_assertion_of_the_hunts_is_silent_whatever_it_says():
    error = AssertionError("unsupported weights: 1, expected 2")
    assert classified(lambda: fail(error), "unsupported") == ("silent", "unsupported weights")


def test_crashes_of_one_place_have_one_cause_whatever_their_figures():
    kind, cause = classified(lambda: json.loads("[1, 2"))
    assert (kind, cause) == classified(lambda: json.loads("[1, 2, 3, 4"))
    assert (kind, " at json/decoder.py:" in cause) == ("crash", True)


def test_a_refusal_is_seen_through_a_wrapper():
    assert classified(lambda: fail(RuntimeError("failed"), NotImplementedError()))[0] == "refused"
    assert classified(lambda: json.dumps(object()), "not JSON serializable")[0] == "refused"


def test_a_mistake_that_never_entered_the_framework_is_not_blamed_on_it():
    assert classified(lambda: json.no_such_function())[0] == "unfit"
    assert classified(lambda: json.loads())[0] == "unfit"
