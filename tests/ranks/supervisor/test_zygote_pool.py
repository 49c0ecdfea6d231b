"""The pool's policy, on real zygotes that import no framework."""

import contextlib
import os
import signal
import socket
import sys
from dataclasses import replace

import pytest

from distrepro.errors import UserError
from distrepro.ranks.rendezvous import rank_config
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.messages import Ask
from distrepro.world_config import WorldConfig

PROGRAM = """
import os
from distrepro.ranks.worker.forking import fork_safety
from distrepro.ranks.worker.forking.zygote import serve

def run_zygote(channel, lifeline):
    fork_safety.watch_imports()
    serve(channel, lifeline, lambda question: [os.getpid(), os.getppid(), os.environ.get("MARK")])
"""
MODULES = {
    "program": PROGRAM,
    "common": "",
    "threaded": "import threading; threading.Thread(target=threading.Event().wait, name='ticker').start()",
    "sized": "import os; os.environ['WORLD_SIZE']",
    "ported": "import os; os.environ['MASTER_PORT']",
    "fatal": "import os; os.abort()",
}


@pytest.fixture
def program(tmp_path):
    for name, text in MODULES.items():
        (tmp_path / f"{name}.py").write_text(text)
    return Program(sys.executable, "program", environment={"PYTHONPATH": str(tmp_path)})


@pytest.fixture
def notes():
    return []


@pytest.fixture
def pool(notes, request):
    with contextlib.closing(ZygotePool(getattr(request, "param", "auto"), notes.append)) as pool:
        yield pool


def facts(pool, program):
    return [answer.reply for answer in pool.ask(program, Ask())]


def sources(starter, size=2, port=1, launch=0):
    ranks = [
        rank_config(WorldConfig(size), rank, ("127.0.0.1", port), (0, rank, size)) for rank in range(size)
    ]
    return starter.sources([rank.variables for rank in ranks], launch)


def test_each_rank_of_each_launch_has_a_zygote_to_itself(pool, program):
    assert not pool.can_fork_at_once(program, (), 2)
    starter = pool.starter(program, ["common"])
    first, second = sources(starter, 4), sources(starter, 2, launch=1)
    assert ({source.spawned for source in first + second}, len({*first, *second})) == ({None}, 6)
    assert (sources(pool.starter(program, ())), sources(starter, launch=1)) == (first[:2], second)
    assert [pool.can_fork_at_once(program, [name], 3) for name in ("common", "other")] == [True, False]
    assert not pool.can_fork_at_once(program, (), 5)


def test_only_the_latest_programs_are_kept(pool, program):
    zygotes = [sources(pool.starter(replace(program, name=name), ()))[0].zygote for name in "abcade"]
    assert [zygote.closed for zygote in zygotes] == [False, True, False, False, False, False]


def test_only_so_many_zygotes_of_one_program_are_kept(pool, program, monkeypatch):
    monkeypatch.setattr("distrepro.ranks.supervisor.zygote_pool._MOST_ZYGOTES", 6)
    starter = pool.starter(program, ["sized"])
    assert [pool.can_fork_at_once(program, (), size) for size in (2, 3)] == [True, False]
    worlds = [sources(starter, size) for size in (2, 3, 1, 4)]
    closed = [{source.zygote.closed for source in world} for world in worlds]
    assert closed == [{False}, {True, False}, {False}, {False}]


def test_a_zygote_whose_ranks_may_be_running_is_kept(pool, program, monkeypatch):
    monkeypatch.setattr("distrepro.ranks.supervisor.zygote_pool._MOST_ZYGOTES", 6)
    starter = pool.starter(program, ())
    earlier = [source.zygote for launch in (1, 2) for source in sources(starter, launch=launch)]
    with contextlib.closing(Channel(socket.socket())) as to_a_rank:
        earlier[2].children.add(to_a_rank)
        sources(starter, launch=3)
    assert [zygote.closed for zygote in earlier] == [True, False, False, True]


def test_a_zygote_that_starts_late_is_asked_the_programs_question(pool, program):
    facts(pool, program)
    assert sources(pool.starter(program, ()), 3)[2].zygote.question == Ask()


def test_a_world_that_cannot_have_the_port_that_an_import_read_is_spawned(pool, program, notes):
    starter = pool.starter(program, ["ported"])
    assert [sources(starter, port=port)[0].spawned for port in (starter.port, 1)] == [None, program]
    assert [note.partition(" since ")[2] for note in notes] == ["ported (line 1) reads MASTER_PORT at import"]


@pytest.mark.parametrize(
    ("pool", "forks", "noted"),
    [("auto", False, 1), ("fork", True, 0), ("spawn", False, 0)],
    indirect=["pool"],
)
def test_an_import_that_makes_a_fork_unsafe(pool, program, notes, forks, noted):
    starters = [pool.starter(program, ["threaded"]) for _ in range(2)]
    assert [sources(starter)[0].spawned for starter in starters] == [None if forks else program] * 2
    assert ["the thread 'ticker'" in note for note in notes] == [True] * noted


@pytest.mark.parametrize(("own_module", "shares"), [("other", True), ("common", False)])
def test_a_release_shares_the_base_unless_it_shadows_its_imports(pool, program, tmp_path, own_module, shares):
    (tmp_path / "release").mkdir()
    (tmp_path / "release" / f"{own_module}.py").touch()
    base, environment = replace(program, imports=["common"]), {**program.environment, "MARK": "x"}
    release = replace(program, paths=[str(tmp_path / "release")], environment=environment, base=base)
    parents = [pid for pid, _, _ in facts(pool, base)] if shares else [os.getpid()] * 2
    assert [found[1:] for found in facts(pool, release)] == [[parent, "x"] for parent in parents]


def test_a_dead_zygote_is_replaced(pool, program, notes):
    with pytest.raises(ZygoteLost, match="the zygote died: SIGABRT"):
        pool.starter(program, ["fatal"])
    second = sources(pool.starter(program, ()))[0].zygote
    os.kill(facts(pool, program)[0][0], signal.SIGKILL)
    assert second.channel.read() is False
    assert [source.zygote.is_alive() for source in sources(pool.starter(program, ()))] == [True, True]
    assert notes == ["the zygote died, and a new one was started"]


def test_an_interrupted_wait_for_imports_leaves_no_answer_behind(pool, program, monkeypatch):
    earlier = sources(pool.starter(program, ()))
    with monkeypatch.context() as patch:
        patch.setattr(
            "distrepro.ranks.supervisor.zygote_pool.wait_for_answers", lambda _: pytest.fail("alarm")
        )
        with pytest.raises(pytest.fail.Exception):
            pool.starter(program, ["common"])
    assert [source.zygote.closed for source in earlier] == [True, True]
    assert [source.zygote.is_alive() for source in sources(pool.starter(program, ["common"]))] == [True, True]


def test_a_cancelled_pool_starts_nothing(pool, program):
    pool.cancel()
    with pytest.raises(UserError, match="cancelled"):
        pool.starter(program, ())
