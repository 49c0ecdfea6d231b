"""Leasing, against a stand-in for nvidia-smi. No test here touches a GPU."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.ranks.cluster import gpus
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions
from distrepro.ranks.supervisor.supervision import Rules, supervise
from distrepro.ranks.supervisor.zygote_handle import Program
from distrepro.ranks.supervisor.zygote_pool import ZygotePool
from distrepro.world_config import WorldConfig

pytestmark = pytest.mark.slow

DEVICES = ["GPU-aa", "GPU-bb", "GPU-cc"]


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\n" + "".join(f"echo {device}, Disabled\n" for device in DEVICES))
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("DISTREPRO_GPU_LOCKS", str(tmp_path / "locks"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def never(line):
    raise TimeoutError(line)


@pytest.mark.parametrize(
    ("setting", "visible"),
    [
        ("", []),
        ("-1", []),
        ("2,0", ["GPU-cc", "GPU-aa"]),
        ("1,7,0", ["GPU-bb"]),
        ("GPU-c, 0", ["GPU-cc", "GPU-aa"]),
    ],
)
def test_cuda_visible_devices(monkeypatch, setting, visible):
    assert gpus.visible_devices() == DEVICES
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert gpus.visible_devices() == visible


def test_the_choice_of_backend(monkeypatch):
    monkeypatch.setattr(gpus, "has_nccl", lambda python: True)
    notes = []
    assert gpus.choose_backend("python", "auto", 3, notes.append) == "nccl"
    assert gpus.choose_backend("python", "gloo", 2, notes.append) == "gloo"
    assert gpus.choose_backend("python", "auto", 4, notes.append) == "gloo"
    assert notes == ["using gloo on CPU: 4 ranks need 4 GPUs, and 3 can be seen"]


@pytest.mark.parametrize("setting", [None, "0,1", "GPU-a,GPU-b", "MIG-1,MIG-2"])
def test_mig_devices_are_not_given_to_nccl(tmp_path, monkeypatch, setting):
    program = tmp_path / "bin" / "nvidia-smi"
    program.write_text(program.read_text().replace("Disabled", "Enabled"))
    monkeypatch.setattr(gpus, "has_nccl", lambda python: True)
    if setting:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    with pytest.raises(TimeoutError, match=r"using gloo on CPU: .* does not support MIG"):
        gpus.choose_backend("python", "auto", 2, never)


def test_amds_gpus_are_not_passed_over_in_silence(tmp_path, monkeypatch):
    (tmp_path / "bin" / "nvidia-smi").write_text("#!/bin/sh\nexit 1")
    monkeypatch.setattr(gpus, "_ROCM_DEVICE", str(tmp_path))
    with pytest.raises(TimeoutError, match=r"using gloo on CPU: .* does not use AMD's GPUs"):
        gpus.choose_backend("python", "auto", 2, never)


def test_too_few_gpus_in_pytest(project):
    project.write("test_it.py", "import pytest\n@pytest.mark.ranks(4, framework=None)\ndef test_it(): pass")
    automatic, insisting = project.run(), project.run("--ranks-backend=nccl")
    assert automatic.outcomes() == {"test_it": "passed"}
    assert "using gloo on CPU: 4 ranks need 4 GPUs" in automatic.output
    assert insisting.outcomes() == {"test_it": "skipped"}
    assert "4 ranks need 4 GPUs, and 3 can be seen" in insisting.tests["test_it"].text


def test_leased_gpus_are_numbered_as_the_machine_has_them_unless_one_is_split(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,GPU-b")
    assert gpus.variables_for(gpus.visible_devices())["CUDA_VISIBLE_DEVICES"] == "2,1"
    program = tmp_path / "bin" / "nvidia-smi"
    program.write_text(program.read_text().replace("Disabled", "Enabled", 1))
    gpus._installed_devices.cache_clear()
    assert gpus.variables_for(gpus.visible_devices()) == {"CUDA_VISIBLE_DEVICES": "GPU-cc,GPU-bb"}


ON_GLOO = """
import os, pytest

AT_IMPORT = os.environ["CUDA_VISIBLE_DEVICES"]

@pytest.mark.ranks(framework=None)
@pytest.mark.parametrize("device", ["cuda", "cpu"] if AT_IMPORT else ["cpu"])
def test_it(device):
    assert (device, AT_IMPORT, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cpu", "", "")

if AT_IMPORT:
    @pytest.mark.ranks(framework=None)
    def test_only_beside_a_gpu():
        raise AssertionError
"""


@pytest.mark.parametrize(
    ("visible", "argument"),
    [("0", "--ranks-start=fork"), ("MIG-1,MIG-2", "--ranks-start=spawn"), ("0,1", "--ranks-backend=gloo")],
)
def test_ranks_on_gloo_and_their_imports_see_no_gpu(project, visible, argument):
    project.write("test_it.py", ON_GLOO)
    run = project.run(argument, env={"CUDA_VISIBLE_DEVICES": visible})
    expected = {"test_it[cpu]": "passed", "test_it[cuda]": "skipped", "test_only_beside_a_gpu": "skipped"}
    assert run.outcomes() == expected
    assert "only where a GPU can be seen" in run.tests["test_it[cuda]"].text


# torch's own choice of a backend by device, with gloo doing the work of an NCCL that this build lacks.
CUDA_BUILD = """
import os, sys

if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch, torch.distributed as dist

    torch.cuda.set_device, torch.cuda.synchronize = lambda device: None, lambda: None
    dist.Backend.register_backend("pretend", lambda *given: dist.ProcessGroupGloo(*given), devices="cuda")
    initialise = dist.init_process_group
    dist.init_process_group = lambda name, **rest: initialise(name.replace("nccl", "pretend"), **rest)
"""


@pytest.fixture
def cuda_build(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.write("site/sitecustomize.py", CUDA_BUILD).parent))
    monkeypatch.setattr(gpus, "has_nccl", lambda python: True)
    project.write("nccl.py", "from distrepro.ranks.cluster import gpus\ngpus.has_nccl = lambda python: True")


@pytest.mark.usefixtures("cuda_build")
def test_cpu_tensors_pass_beside_gpus_unless_nccl_alone_is_asked_for(project):
    project.write(
        "test_it.py",
        """
        import os, pytest, torch, torch.distributed as dist
        from distrepro.invariants import assert_replicas_agree

        @pytest.mark.ranks
        def test_it(rank, rank_device):
            assert (rank_device, os.environ["CUDA_VISIBLE_DEVICES"]) == (torch.device("cuda", rank), "0,1")
            total, names = torch.ones(1), [None, None]
            dist.all_reduce(total)
            dist.all_reduce(total, group=dist.new_group())
            dist.barrier()
            dist.all_gather_object(names, rank)
            assert (total.item(), names) == (4, [0, 1])
            assert_replicas_agree(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)))
        """,
    )
    assert project.run("-pnccl").outcomes() == {"test_it": "passed"}
    assert "device type cpu" in project.run("-pnccl", "--ranks-backend=nccl").tests["test_it"].text


@pytest.mark.usefixtures("cuda_build")
def test_a_case_of_cpu_tensors_gets_its_verdict_on_gloo(write_case, toy, tmp_path):
    control = "dist.all_reduce(torch.ones(1))"
    trigger = "assert os.environ['CUDA_VISIBLE_DEVICES'], 'BUG'"
    case, notes = read_case(write_case(tmp_path / "cases", "1", trigger, control)), []
    with CaseRunner(RankOptions(), notes.append) as runner:
        result = runner.run(case, Interpreter(sys.executable, (str(toy),)))
    assert (result.verdict, result.environment["backend"]) == ("affected", "gloo")
    assert notes[0].startswith("toy-1 is inconclusive on NCCL, so it runs on gloo")


def test_a_waiting_run_holds_nothing():
    with gpus.lease(DEVICES, 2, never) as first:
        with pytest.raises(TimeoutError, match="waiting for 2 free GPUs"), gpus.lease(DEVICES, 2, never):
            pass
        with gpus.lease(DEVICES, 1, never) as last:
            assert first + last == DEVICES


def python(code, **options):
    preamble = f"import os, time\nfrom distrepro.ranks.cluster import gpus\nDEVICES = {DEVICES}\n"
    return subprocess.Popen([sys.executable, "-c", preamble + textwrap.dedent(code)], **options)


def test_concurrent_runs_never_share_or_deadlock(tmp_path):
    code = """
        for _ in range(10):
            with gpus.lease(DEVICES[::{}], 2, str) as held:
                for device in held:
                    os.mkdir(device)
                time.sleep(0.005)
                for device in held:
                    os.rmdir(device)
    """
    runs = [python(code.format(order), cwd=tmp_path) for order in (1, -1, 1, -1)]
    assert [run.wait(200) for run in runs] == [0] * 4


def test_a_killed_run_frees_its_devices():
    code = "with gpus.lease(DEVICES, 3, str): print(flush=True); time.sleep(1000)"
    with python(code, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        try:
            with pytest.raises(TimeoutError), gpus.lease(DEVICES, 1, never):
                pass
        finally:
            holder.kill()
    with gpus.lease(DEVICES, 3, never) as held:
        assert held == DEVICES


@pytest.mark.usefixtures("real_ranks")
def test_a_world_sees_only_its_leased_devices_and_gives_them_back(tmp_path):
    (tmp_path / "telling.py").write_text(
        "import os\n"
        "def run_rank(process):\n"
        "    print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['CUDA_DEVICE_ORDER'], end=' ')\n"
        "    print(process.config.local_rank)\n"
    )
    with contextlib.closing(ZygotePool("spawn", never)) as pool:
        starter = pool.spawner(Program(sys.executable, "telling", [str(tmp_path)]))
        with gpus.lease(DEVICES, 1, never):
            world = start_world(starter, WorldConfig(2, None, "nccl"), never)
        with contextlib.closing(world):
            ranks = supervise(world, Rules(must_exit=True)).transcript.ranks
        printed = [rank.streams["stdout"].text() for rank in ranks]
        assert printed == ["1,2 PCI_BUS_ID 0\n", "1,2 PCI_BUS_ID 1\n"]
        with gpus.lease(DEVICES, 3, never) as held:
            assert held == DEVICES
