import pytest

from distrepro.installation.fair_clock import ThreadTimes, speed_between

ASLEEP, RUNNABLE = ThreadTimes(1, 1, False), ThreadTimes(1, 1, True)


@pytest.mark.parametrize(
    ("before", "after", "speed"),
    [
        pytest.param([ASLEEP], [ASLEEP], 1, id="a deadlock"),
        pytest.param([RUNNABLE], [ThreadTimes(2, 1, True)], 1, id="a loop on a core of its own"),
        pytest.param([RUNNABLE], [ThreadTimes(1.25, 1.75, True)], 0.25, id="a loop on a shared core"),
        pytest.param([RUNNABLE], [RUNNABLE], 0, id="a wait that is not over"),
        pytest.param([RUNNABLE], [ThreadTimes(1.125, 9, True)], 0.125, id="a long wait that is over"),
        pytest.param([ASLEEP] * 8, [ThreadTimes(1.01, 1.25, False)] * 8, 0.75, id="many threads that poll"),
        pytest.param([ASLEEP], [], 1, id="all have ended"),
    ],
)
def test_the_speed_over_one_second(before, after, speed):
    assert speed_between(dict(enumerate(before)), dict(enumerate(after)), 1) == speed
