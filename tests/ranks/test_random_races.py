"""Random asynchronous programs on real ranks, beside a model that knows memory only as sets of cells."""

import random
import re
from dataclasses import dataclass

import numpy
import pytest

pytestmark = pytest.mark.slow

PROGRAMS = 200
CELLS = numpy.arange(24)
HEADER = (
    "import copy, pytest, torch, torch.distributed as dist\npytestmark = pytest.mark.ranks(2, shared=True)"
)


@dataclass
class Step:
    source: str
    by_rank: tuple = ((), ())  # on each, pairs of a view and whether it is written
    starts: str | None = None
    ends: str | None = None


def cells(view):
    return set(eval(view, {"memory": CELLS}).flat)


def run_of(draw, length, start=None):
    start = draw.randrange(len(CELLS) - length + 1) if start is None else start
    return f"memory[{start}:{start + length}]"


def any_view(draw):
    row, column = draw.randrange(4), draw.randrange(6)
    return draw.choice(
        [
            run_of(draw, draw.randrange(4)),
            f"memory[{draw.randrange(24)}::{draw.randint(5, 13)}]",
            f"memory.reshape(4, 6)[:, {column}]",
            f"memory.reshape(4, 6).T[{column}:{column + 2}, {row}:{row + 2}]",
        ]
    )


def call(draw, handle):
    view, peer = run_of(draw, draw.randint(1, 3)), draw.randrange(2)
    one_way = ([(view, peer != 0)], [(view, peer != 1)])
    piece, whole = run_of(draw, 1, draw.randrange(10)), run_of(draw, 2, draw.randrange(10, 23))
    source, by_rank = draw.choice(
        [
            (f"dist.all_reduce({view}, async_op=True)", [[(view, True)]] * 2),
            (f"dist.broadcast({view}, {peer}, async_op=True)", one_way),
            (f"(dist.isend if rank == {peer} else dist.irecv)({view}, 1 - rank)", one_way),
            (
                f"dist.all_gather_into_tensor({whole}, {piece}, async_op=True)",
                [[(whole, True), (piece, False)]] * 2,
            ),
        ]
    )
    return Step(f"{handle} = {source}", by_rank, starts=handle)


def use(draw):
    view, other = any_view(draw), run_of(draw, 2)
    rows, column = draw.sample(range(4), 2), draw.randrange(6)
    picked = draw.choice([f"memory.reshape(4, 6)[{rows}]", f"memory.reshape(4, 6).T[{column}, {rows}]"])
    source, uses = draw.choice(
        [
            (f"{view}.sum()", [(view, False)]),
            (picked, [(picked, False)]),
            (f"{picked} = 1", [(picked, True)]),
            (f"copy.deepcopy({view})", [(view, False)]),
            (f"{view}.tolist()", [(view, False)]),
            (f"{view}.mul_(2)", [(view, True)]),
            (f"{other}.copy_(torch.ones(2))", [(other, True)]),
            (f"torch.neg(torch.ones(2), out={other})", [(other, True)]),
            (f"torch.cat([torch.ones(2), {other}])", [(other, False)]),
            (f"dist.all_reduce({other})", [(other, True)]),
            (f"torch.zeros_like({view}.detach())", []),
        ]
    )
    return Step(source, (uses, uses))


def program(seed):
    draw, steps, waiting = random.Random(seed), [], []

    def wait():
        handle = waiting.pop(draw.randrange(len(waiting)))
        ways = [f"{handle}.wait()"]
        if not any(
            step.starts == handle and "isend" in step.source for step in steps
        ):  # those have no future
            ways += [f"{handle}.get_future().then(id).wait()", f"while not {handle}.is_completed(): pass"]
            if draw.random() < 0.3:
                steps.append(Step(f"{handle}.is_completed()"))
        steps.append(Step(draw.choice(ways), ends=handle))

    for number in range(draw.randint(3, 10)):
        chance = draw.random()
        if chance < 0.3 or not steps:
            waiting.append(f"work{number}")
            steps.append(call(draw, waiting[-1]))
        elif chance < 0.45 and waiting:
            wait()
        else:
            steps.append(use(draw))
    kept = draw.random() < 0.1
    while len(waiting) > kept:
        wait()
    return steps


def first_race(steps, rank):
    """Whether it is a use or a missing wait, and its step."""
    in_flight = {}
    for number, step in enumerate(steps):
        uses = [(cells(view), writes) for view, writes in step.by_rank[rank]]
        held = [each for _, its_uses in in_flight.values() for each in its_uses]
        if any(mine & theirs and (writes or written) for mine, writes in uses for theirs, written in held):
            return "use", number
        in_flight.pop(step.ends, None)
        if step.starts:
            in_flight[step.starts] = (number, uses)
    return next((("never waited", number) for number, _ in in_flight.values()), None)


def test_the_check_agrees_with_the_model(project):
    lines, expected = HEADER.splitlines(), {}
    for seed in range(PROGRAMS):
        steps = program(seed)
        lines += [f"def test_{seed}(rank):", "    memory = torch.zeros(24)"]
        races = {rank: race for rank in (0, 1) if (race := first_race(steps, rank))}
        expected[f"test_{seed}"] = {
            rank: (kind, len(lines) + 1 + step) for rank, (kind, step) in races.items()
        }
        lines += [f"    {step.source}" for step in steps]
    project.write("test_programs.py", "\n".join(lines))
    run = project.run("--ranks-check-races", "--ranks-timeout=30")
    found = {
        name: {
            int(rank): (never.strip() or "use", int(line))
            for rank, never, line in re.findall(r"race: rank (\d) (never waited )?.*?\.py:(\d+)", test.text)
        }
        for name, test in run.tests.items()
    }
    assert found == expected
    assert run.outcomes() == {name: "failed" if races else "passed" for name, races in expected.items()}
    assert PROGRAMS / 4 < sum(map(bool, expected.values())) < PROGRAMS * 3 / 4
