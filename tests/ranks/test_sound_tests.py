def test_no_false_alarm(project):
    project.copy_sample("sound")
    run = project.run()
    assert set(run.outcomes().values()) == {"passed"}
    assert len(run.tests) == 16
    assert "fresh interpreters" not in run.output


def test_reports_on_collectives(project):
    project.write(
        "test_it.py",
        """
        import pytest, unittest, torch, torch.distributed as dist

        @pytest.mark.ranks(5, timeout=2, check_collectives=True)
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
    assert tests["test_it"].text.startswith("hang: ranks 0-3 did not finish within 2 s")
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
