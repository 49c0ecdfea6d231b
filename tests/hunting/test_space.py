import pytest

from distrepro.errors import UserError
from distrepro.hunting.example import Option
from distrepro.hunting.space import Space, contains

OPTIONS = {
    "ranks": Option(2, 3, setting=True),
    "stage": Option(0, 1, 2, main=True),
    "clip": Option(0.0, 1.0, setting=True),
    "tied": Option(False, True),
    "rows": Option(1, 2, 3),
}


def drawn(space, avoid=()):
    return [space.draw(str(seed), avoid) for seed in range(500)]


def test_every_value_is_drawn_and_only_a_main_option_is_named_at_its_first():
    seen = {pair for example in drawn(Space(OPTIONS)) for pair in example.items()}
    assert Space(OPTIONS).unexercised(seen) == {"ranks": [2], "clip": [0.0], "tied": [False], "rows": [1]}


def test_a_known_trigger_is_drawn_rarely_but_not_never():
    trigger = {"stage": 1, "tied": True}
    usual, steered = (sum(contains(e, trigger) for e in drawn(Space(OPTIONS), a)) for a in ((), [trigger]))
    assert 0 < steered < usual / 4


def test_a_trigger_of_one_option_does_not_hide_the_bugs_behind_it():
    usual, steered = (sum("tied" in e for e in drawn(Space(OPTIONS), a)) for a in ((), [{"tied": True}]))
    assert usual / 3 < steered < usual * 0.8


def test_held_options_do_not_vary():
    examples = drawn(Space(OPTIONS, held={"clip": 0.7, "tied": False}))
    assert {(example["clip"], "tied" in example) for example in examples} == {(0.7, False)}


def test_a_users_example_is_completed():
    assert Space(OPTIONS).checked({"clip": 1, "tied": False, "rows": 2.0}) == {
        "stage": 0,
        "clip": 1.0,
        "rows": 2,
    }


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ({"stgae": 1}, "Did you mean stage?"),
        ({"tied": 1}, "cannot be 1; it takes false, true"),
        ({"stage": True}, "cannot be true"),
        ({"rows": 9}, "cannot be 9"),
        ({"ranks": 900}, "cannot be 900"),
        ({"clip": "/a/path"}, "cannot be"),
        ({"clip": float("nan")}, "cannot be NaN"),
        ({"clip": [1]}, "cannot be"),
    ],
)
def test_a_bad_example_is_refused(example, message):
    with pytest.raises(UserError, match=message):
        Space(OPTIONS).checked(example)
