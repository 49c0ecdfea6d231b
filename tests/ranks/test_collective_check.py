"""What the check of collectives reports, and what it says of itself."""

import pytest


def test_reports_on_collectives(project):
    project.write(
        "test_it.py",
        """
        import pytest, unittest, torch, torch.distributed as dist

        @pytest.mark.ranks(5, check_collectives=True)
        def test_it(rank):
            if rank == 3:
                dist.recv(torch.empty(2), src=0)
            elif rank != 4:
                dist.barrier()

        @pytest.mark.ranks
        def test_unchecked(rank):
            dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))

        @pytest.mark.ranks(check_collectives=True)
        class CleaningUp(unittest.TestCase):
            def tearDown(self): dist.barrier()

            def test_tear_down(self):
                self.assertEqual(dist.get_rank(), 0)
                dist.all_reduce(torch.ones(1))

        @pytest.mark.ranks(check_collectives=True)
        def test_finally(rank):
            try:
                assert rank == 0
                dist.all_reduce(torch.ones(1))
            finally:
                dist.barrier()

        @pytest.mark.ranks(check_collectives=True)
        def test_inside_ddp(rank):
            model = torch.nn.Linear(2, 2, dtype=[torch.float32, torch.float64][rank])
            torch.nn.parallel.DistributedDataParallel(model)
        """,
    )
    tests = project.run("--ranks-no-collective-check").tests
    assert tests["test_it"].text.startswith("hang: ranks 0-3 cannot go on, since rank 4 has finished")
    states = [line for line in tests["test_it"].text.splitlines() if line.startswith("rank")]
    assert states == [
        "ranks 0-2: waiting in barrier()",
        "rank 3: waiting in recv(float32[2], src=0)",
        "rank 4: finished",
    ]
    assert tests["test_finally"].text.startswith("rank 1 failed: AssertionError: assert 1 == 0")
    assert tests["CleaningUp::test_tear_down"].text.startswith("rank 1 failed: AssertionError: 1 != 0")
    assert tests["test_unchecked"].outcome == "passed"
    assert tests["test_inside_ddp"].text.startswith("mismatch: rank 0 called broadcast(float32[6], root=0)")


@pytest.fixture(scope="module")
def run(new_project):
    project = new_project()
    project.copy_sample("collectives")
    return project.run()


MISMATCHES = {
    "test_transfer[dtype]": "rank 0 called send(float32[2], dst=1); rank 1 called recv(int32[2], src=0)",
    "test_transfer[size]": "rank 0 called send(float32[2], dst=1); rank 1 called recv(float32[3], src=0)",
    "test_transfer[any-sender]": "rank 0 called send(float32[2], dst=1); rank 1 called recv(int32[2])",
    "test_renumbered[faulty]": "ranks 0, 1 called all_reduce(float32[1], SUM); rank 2 called",
    "test_during_an_exception[handled]": "rank 0 called all_reduce(float32[1], SUM); rank 1 called",
    "test_during_an_exception[handled_after_finally]": "rank 0 called all_reduce(float32[1], SUM); rank 1",
}


@pytest.mark.xdist_group("collectives")
@pytest.mark.parametrize("name", MISMATCHES)
def test_a_mismatch(run, name):
    assert run.tests[name].text.startswith(f"mismatch: {MISMATCHES[name]}")


@pytest.mark.xdist_group("collectives")
@pytest.mark.parametrize("how", ["raised_again", "leaving_a_with"])
def test_an_exception_on_its_way_up_is_the_cause(run, how):
    assert run.tests[f"test_during_an_exception[{how}]"].text.startswith("rank 1 failed: KeyError: 'lost'")


@pytest.mark.xdist_group("collectives")
def test_sound_code_passes_and_what_goes_unchecked_is_said_once(run):
    sound = {name: test.text for name, test in run.tests.items() if "sound" in name}
    assert (len(sound), set(sound.values())) == (5, {""})
    assert run.output.count("smaller groups are not compared, since a test started a world that numbers") == 1
    assert run.output.count("sends are not compared with their receives, since a receive names no") == 1


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_torch_that_cannot_be_hooked_into_is_said_once(project, start):
    stand_in = "from .distributed import distributed_c10d\n__version__, initial_seed = '9.9', object"
    project.write("torch/__init__.py", stand_in)
    project.write("torch/distributed/distributed_c10d.py", "")
    project.write(
        "test_it.py",
        """
        import pytest, torch

        @pytest.mark.ranks([1, 2], framework=None)
        def test_it(): pass
        """,
    )
    run = project.run(f"--ranks-start={start}")
    assert run.status == 0
    assert run.output.count("collectives are not compared, since torch 9.9 cannot be hooked into") == 1
