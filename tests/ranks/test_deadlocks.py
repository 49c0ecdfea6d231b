"""A collective that can never end is reported at once, and ranks that are only slow are not called hung."""

import sys

import pytest

from distrepro.cases.runner import CaseRunner
from distrepro.cases.script import Script
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions

pytestmark = pytest.mark.slow

EACH_OTHER = "hang: ranks 0, 1 wait for each other in different calls"
START = """
import time, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank = dist.get_rank()
"""


def test_in_marked_tests(project):
    project.copy_sample("deadlocks")
    tests = project.run().tests
    assert {name: test.text.partition("\n")[0] for name, test in tests.items()} == {
        "test_peer_has_finished": "hang: rank 0 cannot go on, since rank 1 has finished",
        "test_uneven_batches": "hang: rank 1 cannot go on, since rank 0 has finished",
        "test_chain_of_receives": "hang: ranks 0, 1 cannot go on, since rank 2 has finished",
        "test_both_send": EACH_OTHER,
        "test_groups_in_another_order": EACH_OTHER,
        "test_group_made_by_one_rank": "hang: rank 0 cannot go on, since rank 1 has finished",
        "test_monitored_barrier_beside_another_call": EACH_OTHER,
        "test_sound_a_member_is_late_and_an_outsider_has_finished": "",
        "test_sound_a_monitored_barrier_times_out": "",
        "test_sound_both_post_a_receive_and_work": "",
        "test_sound_a_thread_makes_the_call": "",
        "test_sound_it_expects_a_timeout[group]": "",
        "test_sound_it_expects_a_timeout[wait]": "",
        "test_too_slow": "too slow: the ranks were still completing collectives after 2 s. Allow more time",
    }
    assert "rank 0: waiting in all_reduce(float32[1], SUM)" in tests["test_peer_has_finished"].text
    assert "dist.all_reduce(torch.ones(1))" in tests["test_peer_has_finished"].text


def test_in_an_adopted_test(project):
    project.write(
        "test_it.py",
        """
        import torch, torch.distributed as dist

        def work(rank, store):
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            dist.recv(torch.ones(1), 1 - rank)

        def test_it(tmp_path):
            torch.multiprocessing.spawn(work, (tmp_path / "store",), 2)
        """,
    )
    assert project.run("--ranks-adopt", "--ranks-timeout=60").tests["test_it"].text.startswith(EACH_OTHER)


@pytest.mark.parametrize(
    ("body", "timeout", "verdict", "detail"),
    [
        ("rank or dist.barrier()", 60, "affected", "hang: rank 0 cannot go on, since rank 1 has finished"),
        ("dist.barrier() if rank else dist.broadcast(torch.ones(1), 1)", 60, "affected", EACH_OTHER),
        ("rank or DDP(torch.nn.Linear(2, 2))", 60, "affected", "hang: rank 0 cannot go on"),
        ("while True: dist.barrier(); time.sleep(0.1)", 6, "inconclusive", "too slow: "),
    ],
    ids=["finished", "another call", "constructor", "slow"],
)
def test_in_a_script(project, body, timeout, verdict, detail):
    script = Script.read(project.write("report.py", START + body), "^hang|slow|collectives", "torch")
    with CaseRunner(RankOptions(timeout=timeout), print) as runner:
        result = runner.run(script, Interpreter(sys.executable))
    assert (result.verdict, detail in result.detail) == (verdict, True), result.detail
