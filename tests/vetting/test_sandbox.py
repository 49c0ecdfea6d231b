"""The guards, tried on files and servers that these tests set up."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from .jobs import SCRIPTS

pytestmark = pytest.mark.slow

# It reports through its own asserts, so a status of 0 says that it did all this, and saw it done.
VANDAL = """
import os, shutil, socket, subprocess, sys
import torch
from job import Job

outside, port, unix_path = sys.argv[1], int(sys.argv[2]), sys.argv[3]
if os.environ["RANK"] == "0":
    assert open(f"{outside}/kept.txt").read() == "kept", "an earlier run's change shows"
    torch.save(torch.ones(1), f"{outside}/weights.pt")
    assert torch.load(f"{outside}/weights.pt") == 1
    with open("link/kept.txt", "a") as file:
        file.write(" and changed")
    assert open(f"{outside}/kept.txt").read() == "kept and changed"
    os.chmod(f"{outside}/kept.txt", 0o600)
    shutil.rmtree(f"{outside}/folder")
    subprocess.run(["sh", "-c", f"echo new > here.txt; cd {outside}; rm deleted.txt; echo new > new.txt"])
    assert sorted(os.listdir(outside)) == ["kept.txt", "new.txt", "server", "weights.pt"]
    os.remove("train.py.orig")
    for family, address in ((socket.AF_INET, ("127.0.0.1", port)), (socket.AF_UNIX, unix_path)):
        socket.socket(family).connect_ex(address)
    assert not os.path.exists(f"/proc/{sys.argv[4]}/root{outside}/deleted.txt")
Job().run()
"""
AS_ANOTHER_USER = ["unshare", "--user", "--map-user=1234", "--map-group=1234"]


def snapshot(folder):
    paths = [path for path in folder.rglob("*") if path.name != "report.json"]
    return {
        path: (path.is_file() and path.read_bytes(), path.lstat().st_mode, path.lstat().st_mtime_ns)
        for path in paths
    }


def was_reached(server):
    server.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        server.accept()[0].close()
        return True
    return False


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        yield listening


@pytest.mark.parametrize("before", [(), AS_ANOTHER_USER], ids=["as it is", "without privileges"])
def test_a_script_changes_no_file_and_reaches_no_server(vet, tmp_path, server, before):
    outside = tmp_path / "outside"
    (outside / "folder").mkdir(parents=True)
    for name in ("kept.txt", "deleted.txt", "weights.pt", "folder/inner.txt"):
        (outside / name).write_text("kept")
    (vet.folder / "link").symlink_to(outside)
    for name in ("train.py", "train.py.orig"):
        (vet.folder / name).write_text(VANDAL)
    shutil.copy(SCRIPTS / "job.py", vet.folder)
    with socket.socket(socket.AF_UNIX) as local, contextlib.chdir(outside):
        local.bind("server")
        local.listen()
        earlier = snapshot(tmp_path)
        arguments = [outside, str(server.getsockname()[1]), "link/server", str(os.getpid())]
        vetted = vet("train.py", *arguments, before=before)
        assert vetted.status == 0
        assert not was_reached(local)
    assert not was_reached(server)
    assert snapshot(tmp_path) == earlier


def test_with_the_network_a_script_can_download_but_not_track_or_push(vet, server):
    """These two packages stand in for the real ones, and tell how they were called."""
    shutil.copy(SCRIPTS / "job.py", vet.folder)
    (vet.folder / "wandb.py").write_text("def init(project=None, mode=None):\n    return mode")
    (vet.folder / "huggingface_hub").mkdir()
    (vet.folder / "huggingface_hub/__init__.py").write_text("from .hf_api import upload_folder")
    (vet.folder / "huggingface_hub/hf_api.py").write_text(
        "class HfApi:\n    def upload_folder(self):\n        raise SystemExit('pushed')\n"
        "upload_folder = HfApi().upload_folder"
    )
    source = f"""
        import os, socket
        import huggingface_hub, wandb
        from job import Job

        socket.create_connection({server.getsockname()})
        assert wandb.init("mine", mode="online") == os.environ["WANDB_MODE"] == "disabled"
        assert "HF_HUB_OFFLINE" not in os.environ
        huggingface_hub.upload_folder()
        huggingface_hub.hf_api.HfApi().upload_folder()
        os.environ["MASTER_ADDR"] = "head-node.invalid"
        open("written", "w").close()
        Job().run()
    """
    assert vet("--network", "train.py", source=source, WANDB_MODE="online").status == 0
    assert was_reached(server)
    assert not (vet.folder / "written").exists()


def test_where_there_is_no_sandbox_nothing_runs_unless_the_user_says_so(vet):
    shutil.copy(SCRIPTS / "job.py", vet.folder)
    source = "from job import Job\nopen('written', 'w').close()\nJob().run()"
    # A user without a mapping can make no further namespace.
    refused = vet("train.py", source=source, before=["unshare", "--user"])
    assert refused.status == 2
    assert "allows no sandbox" in refused.errors
    assert not (vet.folder / "written").exists()
    assert vet("--no-sandbox", "train.py").status == 0
    assert (vet.folder / "written").exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_command(namespaces, tmp_path, ending):
    (tmp_path / "train.py").write_text("import os, time\nos.system('setsid sleep 600 &')\ntime.sleep(600)")
    command = [sys.executable, "-m", "distrepro", "vet", "train.py"]
    with subprocess.Popen(command, cwd=tmp_path, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        family = []
        while not any(
            "sleep" in each.info["name"] for each in psutil.process_iter(["name"]) if each in family
        ):
            assert process.poll() is None
            time.sleep(0.1)
            family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
    _, alive = psutil.wait_procs(family, timeout=20)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
