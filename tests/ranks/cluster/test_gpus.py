"""Leasing, against a stand-in for nvidia-smi. No test here touches a GPU."""

import contextlib
import os
import subprocess
import sys
import textwrap

import pytest

from distrepro.frameworks import WorldConfig
from distrepro.ranks.cluster import gpus
from distrepro.ranks.cluster.local import start_world
from distrepro.ranks.supervisor.supervision import Rules, supervise
from distrepro.ranks.supervisor.zygote_handle import Program
from distrepro.ranks.supervisor.zygote_pool import ZygotePool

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


def test_a_world_sees_only_its_leased_devices_and_gives_them_back(tmp_path):
    (tmp_path / "telling.py").write_text(
        "import os\n"
        "def run_rank(process):\n"
        "    print(os.environ['CUDA_VISIBLE_DEVICES'], process.config.local_rank)\n"
    )
    with contextlib.closing(ZygotePool("spawn", never)) as pool:
        starter = pool.spawner(Program(sys.executable, "telling", [str(tmp_path)]))
        with gpus.lease(DEVICES, 1, never):
            world = start_world(starter, WorldConfig(2, None, "nccl"), never)
        with contextlib.closing(world):
            ranks = supervise(world, Rules(must_exit=True)).transcript.ranks
        assert [rank.streams["stdout"].text() for rank in ranks] == ["GPU-bb,GPU-cc 0\n", "GPU-bb,GPU-cc 1\n"]
        with gpus.lease(DEVICES, 3, never) as held:
            assert held == DEVICES
