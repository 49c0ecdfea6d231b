import contextlib
import threading

import pytest

from distrepro.matrix.runner_pool import RunnerPool


def test_a_job_gets_the_runner_that_last_had_its_python():
    pool = RunnerPool(["one", "two"])
    with pool.lend("a") as of_a, pool.lend("b") as of_b:
        assert of_a != of_b
    for python, expected in [("b", of_b), ("a", of_a), ("a", of_a), ("b", of_b)]:
        with pool.lend(python) as runner:
            assert runner == expected


@pytest.mark.parametrize(
    ("waiting", "served"),
    [
        ("c a", "a c"),  # its own Python first
        ("b c", "c b"),  # the other runner has b
        ("c d c", "c c d"),
        ("b b", "b b"),  # rather than stay idle
    ],
)
def test_which_waiting_job_a_returned_runner_takes(waiting, served, wait_for):
    pool, order = RunnerPool(["one", "two"]), []

    def job(python):
        with pool.lend(python):
            order.append(python)

    with pool.lend("b"), contextlib.ExitStack() as first:
        first.enter_context(pool.lend("a"))
        for count, python in enumerate(waiting.split(), 1):
            threading.Thread(target=job, args=[python], daemon=True).start()
            wait_for(lambda count=count: len(pool._wanted) == count, 30)
        first.close()
        wait_for(lambda: len(order) == len(waiting.split()), 30)
    assert order == served.split()


def test_all_idle_runners_are_taken_when_several_come_back_at_once(wait_for):
    pool, together = RunnerPool(["one", "two", "three"]), threading.Barrier(4, timeout=30)
    lent = []

    def job(python):
        with pool.lend(python) as runner:
            lent.append(runner)
            together.wait()

    with pool.lend("a"), pool.lend("b"), pool.lend("c"):
        for python in "dda":
            threading.Thread(target=job, args=[python], daemon=True).start()
        wait_for(lambda: len(pool._wanted) == 3, 30)
    together.wait()
    assert sorted(lent) == ["one", "three", "two"]
