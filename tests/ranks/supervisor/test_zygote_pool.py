"""The pool's policy, on real zygotes that import no framework."""

import contextlib
import os
import signal
import sys
from dataclasses import replace

import pytest

from distrepro.errors import UserError
from distrepro.ranks.supervisor.zygote_handle import Program, ZygoteLost
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.ranks.worker.messages import Ask

PROGRAM = """
import os
from distrepro.ranks.worker.zygote import serve

def run_zygote(channel, lifeline):
    serve(channel, lifeline, lambda question: [os.getpid(), os.getppid(), os.environ.get("MARK")])
"""
MODULES = {
    "program": PROGRAM,
    "common": "",
    "threaded": "import threading; threading.Thread(target=threading.Event().wait, name='ticker').start()",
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


def facts(zygote):
    return zygote.ask(question=Ask()).reply


def test_a_program_keeps_its_zygote_until_another_needs_one(pool, program):
    assert not pool.can_fork_at_once(program, ())
    first = pool.starter(program, ["common"])
    assert (first.spawned, pool.starter(program, ()).zygote) == (None, first.zygote)
    assert [pool.can_fork_at_once(program, [name]) for name in ("common", "other")] == [True, False]
    pool.zygote(replace(program, name="another"))
    assert first.zygote.closed


@pytest.mark.parametrize(
    ("pool", "forks", "noted"),
    [("auto", False, 1), ("fork", True, 0), ("spawn", False, 0)],
    indirect=["pool"],
)
def test_an_import_that_makes_a_fork_unsafe(pool, program, notes, forks, noted):
    starters = [pool.starter(program, ["threaded"]) for _ in range(2)]
    assert [starter.spawned for starter in starters] == [None if forks else program] * 2
    assert ["the thread 'ticker'" in note for note in notes] == [True] * noted


@pytest.mark.parametrize(("own_module", "shares"), [("other", True), ("common", False)])
def test_a_release_shares_the_base_unless_it_shadows_its_imports(pool, program, tmp_path, own_module, shares):
    (tmp_path / "release").mkdir()
    (tmp_path / "release" / f"{own_module}.py").touch()
    release = replace(
        program, paths=[str(tmp_path / "release")], environment={**program.environment, "MARK": "x"}
    )
    _, parent, mark = facts(pool.zygote(release, program, ["common"]))
    assert (parent != os.getpid(), mark) == (shares, "x")


def test_a_dead_zygote_is_replaced(pool, program, notes):
    with pytest.raises(ZygoteLost, match="the zygote died: SIGABRT"):
        pool.starter(program, ["fatal"])
    second = pool.starter(program, ()).zygote
    os.kill(facts(second)[0], signal.SIGKILL)
    assert second.channel.read() is False
    assert pool.starter(program, ()).zygote.is_alive()
    assert notes == ["the zygote died, and a new one was started"]


def test_a_cancelled_pool_starts_nothing(pool, program):
    pool.cancel()
    with pytest.raises(UserError, match="cancelled"):
        pool.starter(program, ())
