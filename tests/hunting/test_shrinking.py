from hypothesis import given
from hypothesis import strategies as st

from distrepro.hunting.example import Option
from distrepro.hunting.faults import Origin
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.shrinking import Shrinker
from distrepro.hunting.space import Space, contains

NAMES = "abcdefgh"
SPACE = Space({name: Option("plain", "odd", "odder") for name in NAMES})
EXAMPLES = st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["odd", "odder"]))


def shrunk(start, kind_of, space=SPACE):
    def run(options):
        kind, _, cause = kind_of(options).partition(" ")
        return ExampleOutcome(options, kind, Origin("error", cause))

    shrinker = Shrinker(run(start), space, run)
    shrinker.shrink()
    return shrinker


@given(triggers=st.lists(EXAMPLES, min_size=1, max_size=3), noise=EXAMPLES)
def test_what_is_left_fails_and_nothing_more_can_go(triggers, noise):
    def kind_of(options):
        return "silent" if any(contains(options, trigger) for trigger in triggers) else "passed"

    shrinker = shrunk(noise | triggers[0], kind_of)
    left = shrinker.smallest.options
    assert left in triggers
    assert all(kind_of({k: v for k, v in left.items() if k != name}) == "passed" for name in left)
    assert not left or kind_of(shrinker.passing_neighbour) == "passed"


def test_options_that_are_refused_apart_go_together():
    def kind_of(options):
        return "refused" if ("a" in options) != ("b" in options) else "silent" if "c" in options else "passed"

    assert shrunk(dict.fromkeys("abc", "odd"), kind_of).smallest.options == {"c": "odd"}


def test_a_failure_is_not_given_up_for_a_lesser_one_or_another_crash():
    for first in ("silent", "crash here"):
        smallest = shrunk(
            dict.fromkeys("ab", "odd"), lambda o, k=first: k if "a" in o else "crash there"
        ).smallest
        assert smallest.options == {"a": "odd"}


def test_main_and_held_options_stay():
    space = Space({"stage": Option(0, 1, main=True), "a": Option(0, 1), "b": Option(0, 1)}, held={"a": 1})
    assert shrunk({"stage": 1, "a": 1, "b": 1}, lambda _: "silent", space).smallest.options == {
        "stage": 1,
        "a": 1,
    }
