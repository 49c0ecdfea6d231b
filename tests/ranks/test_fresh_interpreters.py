"""Where a fork would be unsafe, ranks are fresh interpreters."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("arguments", [(), ("-n", "1")], ids=["alone", "xdist"])
def test_it_falls_back_and_says_at_the_start_which_module_did_it(project, arguments):
    project.write("library/__init__.py", "from . import ticking")
    project.write(
        "library/ticking.py",
        """\
        import threading

        def start():
            thread = threading.Thread(target=threading.Event().wait, name="ticker", daemon=True)
            thread.start()
            return thread

        ticker = start()
        """,
    )
    project.write(
        "test_it.py",
        """
        import pytest, library

        @pytest.mark.ranks(framework=None)
        @pytest.mark.parametrize("letter", {"a", "b"})
        def test_it(letter): assert library.ticking.ticker.is_alive()
        """,
    )
    run = project.run("-v", *arguments)
    assert list(run.outcomes().values()) == ["passed"] * 2
    before, after = run.output.split("since library.ticking (line 8) started the thread 'ticker'")
    assert "ranks start as fresh interpreters" in before
    assert "PASSED" in after


def test_cudas_driver_at_import(project):
    """With MIG devices, `cuda.is_available()` asks the driver."""
    stand_in = (
        "import types\n_C = types.SimpleNamespace(_cuda_getDeviceCount=lambda: 1)\ninitial_seed = object"
    )
    project.write("torch/__init__.py", stand_in)
    project.write(
        "test_it.py",
        """\
        import pytest, torch
        torch._C._cuda_getDeviceCount()

        @pytest.mark.ranks(1, framework=None)
        def test_it(): pass
        """,
    )
    assert "since test_it (line 2) started CUDA's driver" in project.run().output


def test_a_jax_backend_at_import(project):
    project.write(
        "test_it.py",
        """
        import jax, pytest

        ONES = jax.numpy.ones(2)

        @pytest.mark.ranks(framework="jax", devices=2)
        def test_it():
            assert (jax.device_count(), ONES.sum()) == (4, 2)
        """,
    )
    run = project.run("-n", "1", env={"JAX_PLATFORMS": "cpu"})
    assert run.outcomes() == {"test_it": "passed"}
    assert "since test_it (line 4) started a JAX backend" in run.output


def test_a_threaded_torch_operation_at_import(project):
    project.write(
        "test_it.py",
        """
        import pytest, torch

        torch.set_num_threads(2)
        torch.ones(2**20).exp()

        @pytest.mark.ranks
        def test_it():
            torch.distributed.all_reduce(torch.ones(2**20).exp())
        """,
    )
    run = project.run()
    assert run.outcomes() == {"test_it": "passed"}
    assert "since test_it (line 4) led to a multi-threaded torch operation" in run.output


def test_faults_are_named_in_fresh_interpreters_too(project):
    project.write(
        "test_it.py",
        """
        import os, time, pytest

        pytestmark = pytest.mark.ranks(framework=None)

        def test_dies(rank):
            rank and os.abort()

        @pytest.mark.ranks(timeout=1)
        def test_hangs(rank):
            time.sleep(1000 * rank)
        """,
    )
    tests = project.run("--ranks-start", "spawn").tests
    assert tests["test_dies"].text.startswith("rank 1 died: SIGABRT")
    assert "time.sleep(1000 * rank)" in tests["test_hangs"].text


def test_a_seed_set_at_import_survives_the_fork(project):
    project.write(
        "test_it.py",
        """
        import random, numpy, pytest

        random.seed(5)
        numpy.random.seed(5)

        @pytest.mark.ranks(framework=None)
        def test_it():
            assert random.random() == random.Random(5).random()
            assert numpy.random.rand() == numpy.random.RandomState(5).rand()
        """,
    )
    assert project.run().outcomes() == {"test_it": "passed"}


def test_a_zygote_that_dies_at_import_fails_the_test_with_its_output(project):
    project.write(
        "test_it.py",
        """
        import os, pytest

        if os.getpid() == os.getsid(0):
            print("only in the zygote")
            os.abort()

        @pytest.mark.ranks(framework=None)
        def test_it(): pass

        def test_unmarked(): pass
        """,
    )
    tests = project.run().tests
    assert tests["test_it"].text.startswith("the zygote died: SIGABRT")
    assert "only in the zygote" in tests["test_it"].text
    assert "pluggy" not in tests["test_it"].text
    assert tests["test_unmarked"].outcome == "passed"


@pytest.mark.parametrize(
    ("between", "outcome"),
    [
        ("os.kill(os.getppid(), signal.SIGKILL); time.sleep(1000)", "failed"),
        ("import torch._dynamo", "passed"),
    ],
    ids=["it dies", "a later import makes it unsafe"],
)
def test_idle_shared_ranks_are_replaced_with_their_zygote(project, between, outcome):
    project.write("torch/__init__.py", "def initial_seed(): return object()")
    project.write("torch/_dynamo.py", "import threading; threading.Timer(1000, print).start()")
    project.write(
        "test_it.py",
        f"""
        import os, signal, time, pytest

        pytestmark = pytest.mark.ranks(1, framework=None)

        @pytest.mark.ranks(shared=True)
        def test_first(): pass

        def test_between(): {between}

        @pytest.mark.ranks(2, shared=True)
        def test_on_a_new_zygote(): pass

        @pytest.mark.ranks(shared=True)
        def test_last(): pass
        """,
    )
    assert list(project.run().outcomes().values()) == ["passed", outcome, "passed", "passed"]
