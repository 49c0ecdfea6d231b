"""Two torchrun agents on this machine stand for two machines."""

import socket

import pytest

from distrepro.ranks.cluster.torchrun import Greeting, TorchrunCluster
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.messages import Hello

pytestmark = pytest.mark.slow

TESTS = """
    import os, time
    import pytest, torch, torch.distributed as dist
    from distrepro.invariants import assert_resume_matches

    pytestmark = pytest.mark.ranks

    def total(number):
        tensor = torch.tensor([number])
        dist.all_reduce(tensor)
        return tensor.item()

    def test_places(rank, world_size):
        assert (world_size, total(rank)) == (3, 3)
        assert os.environ["GROUP_RANK"] + os.environ["LOCAL_RANK"] == ["00", "10", "11"][rank]
        assert os.environ["AGENT"] == os.environ["GROUP_RANK"]

    def test_fails(rank):
        print("from", rank)
        assert rank != 2
        total(1)

    def test_kept_apart(): assert total(5) == 15

    def test_dies(rank): os.abort() if rank == 1 else total(1)

    @pytest.mark.ranks(timeout=2)
    def test_hangs(rank): time.sleep(1000) if rank == 2 else total(1)

    def test_mismatch(rank): total(1 if rank else 1.0)

    @pytest.mark.ranks(2, shared=True)
    @pytest.mark.parametrize("number", range(2))
    def test_fewer(number): assert total(1) == 2

    @pytest.mark.ranks(4)
    def test_more(): pass

    @pytest.mark.parametrize("size", [2, 4])
    def test_resized(size): assert_resume_matches(lambda _: [2], lambda _: [total(1)], world_size=size)
"""
# torchrun's own store listens on every interface. This keeps it on loopback.
LOCAL_STORE = """
import functools, socket, sys
import torch.distributed.elastic.rendezvous.static_tcp_rendezvous as static
from torch.distributed.run import main
from distrepro.frameworks.torch import store_on_socket

if "--node-rank=0" in sys.argv:
    listener = socket.socket(fileno=int(sys.argv.pop(1)))
    static.TCPStore = functools.partial(static.TCPStore, master_listen_fd=listener.detach())
    static.TCPStore = functools.partial(store_on_socket, static.TCPStore)
main()
"""


@pytest.fixture
def agent(project):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def start(nodes, node, ranks):
            own = [str(listener.fileno())] * (node == 0)
            where = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
            sizes = [f"--nnodes={nodes}", f"--node-rank={node}", f"--nproc-per-node={ranks}"]
            return project.start(
                f"--junitxml=junit{node}.xml",
                launcher=["-c", LOCAL_STORE, *own, *where, *sizes],
                env={"AGENT": str(node), "GLOO_SOCKET_IFNAME": "lo"},
                pass_fds=list(map(int, own)),
            )

        yield start


def test_two_agents_give_one_merged_report(project, agent):
    project.write("test_it.py", TESTS)
    agents = [agent(2, 0, 1), agent(2, 1, 2)]
    first, second = map(project.finish, agents)
    ends = {
        name: test.text.partition(":")[0] if test.outcome == "failed" else test.outcome
        for name, test in first.tests.items()
    }
    assert ends == {
        "test_places": "passed",
        "test_fails": "rank 2 failed",
        "test_kept_apart": "passed",
        "test_dies": "rank 1 died",
        "test_hangs": "hang",
        "test_mismatch": "mismatch",
        "test_fewer[0]": "passed",
        "test_fewer[1]": "passed",
        "test_more": "skipped",
        "test_resized[2]": "passed",
        "test_resized[4]": "error",
    }
    assert "resumes on 4 ranks, and torchrun started only 3" in first.tests["test_resized[4]"].text
    assert "it needs 4 ranks, and torchrun started 3" in first.tests["test_more"].text
    assert first.tests["test_fails"].sections["Captured stdout rank 2"] == "from 2\n"
    assert "time.sleep(1000)" in first.tests["test_hangs"].text.split("rank 2: running")[1]
    assert first.output.count("4 failed, 5 passed, 1 skipped, 1 error") == 1
    assert "test session starts" not in second.output
    assert [path.name for path in project.folder.glob("junit*")] == ["junit0.xml"]
    assert first.status == second.status == 1


def test_a_suite_without_the_marker_runs_as_it_did(project, agent):
    project.write(
        "test_it.py",
        """
        import torch.distributed as dist

        def test_it():
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
        """,
    )
    run = project.finish(agent(1, 0, 2))
    assert (run.status, run.output.count("1 passed"), run.output.count("test session starts")) == (0, 2, 2)


def test_the_leader_drops_whoever_lacks_the_token_whatever_they_send():
    leader = TorchrunCluster.__new__(TorchrunCluster)  # without torchrun's store
    with socket.create_server(("127.0.0.1", 0)) as server:
        vars(leader).update(_server=server, _token="right", _followers={})
        callers = [socket.create_connection(server.getsockname()) for _ in range(5)]
        callers[0].sendall(b"5\n")
        callers[1].sendall(b'{"#kind": "other"}\n')
        for caller, message in zip(
            callers[2:], [Hello(1), Greeting(1, "wrong"), Greeting(1, "right")], strict=True
        ):
            Channel(caller.dup()).send(message)
        (link,) = leader._accept(2).values()
    link.send(Hello(7))
    assert [Channel(caller).receive(Hello) for caller in callers] == [None, None, None, None, Hello(7)]
