"""What differs from one machine, Python or torch to the next."""

import resource

import pytest


def test_a_python_without_memfd_create(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch

        vars(os).pop("memfd_create", None)

        @pytest.mark.ranks
        def test_it(): torch.distributed.barrier()
        """,
    )
    assert project.run().outcomes() == {"test_it": "passed"}


def test_small_socket_buffers(project):
    """As on macOS. Neither the settings nor the task fit, and the rank prints before it reads its task."""
    project.write(
        "test_it.py",
        """
        import os, socket, pytest

        def small_pair(pair=socket.socketpair):
            ends = pair()
            for end in ends:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2048)
            return ends

        socket.socketpair = small_pair
        if "DISTREPRO_RANK_SIDE" in os.environ:
            print("x" * 2**18)

        @pytest.mark.ranks(framework=None)
        @pytest.mark.parametrize("long", ["y" * 20_000])
        def test_it(long): pass
        """,
    )
    process = project.start("--ranks-start=spawn", "--deselect", "z" * 20_000)
    try:
        process.wait(200)
    finally:
        process.kill()
    assert list(project.finish(process).outcomes().values()) == ["passed"]


@pytest.mark.parametrize("limit", [16, 24, 32, 48])
def test_too_few_descriptors(project, limit):
    project.write(
        "test_it.py", "import pytest\n@pytest.mark.ranks([1, 8], framework=None)\ndef test_it(): pass"
    )
    run = project.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)))
    assert run.tests["test_it[8ranks]"].text.startswith("too few file descriptors")
    assert run.tests["test_it[1ranks]"].text.partition(":")[0] in ("", "too few file descriptors")
    assert "Traceback" not in run.output


def test_ranks_start_over_sockets_that_are_handled_as_on_macos(project):
    project.write(
        "sitecustomize.py",
        """
        import sys

        def pretend(event, arguments):
            if channel := sys.modules.get("distrepro.ranks.worker.channel"):
                vars(channel)["_HAS_BSD_SOCKETS"] = True

        sys.addaudithook(pretend)
        """,
    )
    project.write(
        "test_it.py",
        """
        import pytest
        from distrepro.ranks.worker import channel

        @pytest.mark.ranks(framework=None)
        @pytest.mark.parametrize("long", ["y" * 20_000])
        def test_it(long):
            assert channel._HAS_BSD_SOCKETS
        """,
    )
    run = project.run("--ranks-start=spawn", env={"PYTHONPATH": str(project.folder)})
    assert list(run.outcomes().values()) == ["passed"]
