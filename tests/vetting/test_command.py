"""`distrepro vet` as a user meets it."""

import shutil

import pytest

from distrepro.results import storage
from distrepro.vetting.findings import KINDS

from .jobs import SCRIPTS

FORGETFUL = """
import sys
from job import Job

class Forgetful(Job):
    def begin_epoch(self):
        assert sys.argv[1:] == ["--nproc", "-m", "two words"]

Forgetful().run()
"""
ITS_OWN = ("--nproc", "-m", "two words")

pytestmark = pytest.mark.slow


@pytest.fixture
def vet(vet):
    shutil.copy(SCRIPTS / "job.py", vet.folder)
    return vet


def test_a_mistake_has_its_line_its_evidence_and_its_remedy(vet, tmp_path):
    vetted = vet("train.py", *ITS_OWN, source=FORGETFUL)
    lines = vetted.output.splitlines()
    (finding,) = vetted.document["findings"]
    assert vetted.status == 1
    assert lines[0] == f"job.py:{finding['line']}: mistake: no-set-epoch"
    assert "DistributedSampler(data)" in lines[1]
    assert "1 mistake, in 12 steps on 2 ranks." in lines
    assert finding.keys() == {"kind", "level", "file", "line", "detail", "remedy", "case"}
    assert (finding["file"], finding["case"]) == ("job.py", None)
    checks = {each["kind"]: each for each in vetted.document["checks"]}
    assert list(checks) == list(KINDS)
    assert checks["no-set-epoch"]["outcome"] == "failed"
    assert all(each["reason"] for each in checks.values() if each["outcome"] == "not checked")
    assert storage.load(tmp_path / "report.json") == []


def test_a_project_can_accept_a_kind_and_run_a_module(vet):
    (vet.folder / "pyproject.toml").write_text('[tool.distrepro]\nignore = ["no-set-epoch"]')
    vetted = vet("-m", "train", *ITS_OWN, source=FORGETFUL)
    assert vetted.status == 0
    assert "Found, and ignored as you asked: no-set-epoch." in vetted.output


def test_a_crash_is_no_pass_and_shows_the_scripts_own_traceback(vet):
    source = """
        from job import Job

        class Crashing(Job):
            def end_epoch(self):
                if self.rank == 1:
                    raise KeyError("\\x1b[2Jmine")

        Crashing().run()
    """
    vetted = vet("train.py", source=source)
    assert vetted.status == 2
    assert vetted.document["findings"] == []
    assert 'train.py", line 7, in end_epoch' in vetted.output
    assert "Nothing in the error points to our redirection" in vetted.output
    assert "\x1b" not in vetted.output


def test_an_observers_failure_is_not_blamed_on_the_script(vet):
    source = """
        from job import DataLoader, Job

        class Opaque:
            def tobytes(self, encoding):
                return b""

        Job.make_loader = lambda job, data: DataLoader([Opaque()], None)
        Job().run()
    """
    vetted = vet("train.py", source=source)
    assert vetted.status == 2
    assert "The fault is ours" in vetted.output
    assert "- anything: the script did not get as far as a step" in vetted.output


def test_a_script_that_falls_silent_is_no_pass(vet):
    source = "import time\nfrom job import Job\nJob.end_epoch = lambda job: time.sleep(600)\nJob().run()"
    vetted = vet("--timeout", "4", "train.py", source=source)
    assert vetted.status == 2
    assert "did not finish within 4 s" in vetted.output


def test_a_script_that_waits_for_another_machine_is_told_so(vet):
    source = (
        "import torch.distributed as dist, torch.multiprocessing as mp\n"
        "def work(gpu): dist.init_process_group('nccl', rank=gpu, world_size=2)\n"
        "if __name__ == '__main__': mp.spawn(work)"
    )
    vetted = vet("--timeout", "8", "train.py", source=source)
    assert vetted.status == 2
    assert "Only 1 of 2 ranks came" in vetted.output


def test_a_folder_that_is_named_after_gpus_does_not_put_the_blame_on_us(vet):
    vetted = vet("train.py", source="open('multi_gpu_runs/missing.txt')")
    assert "would probably fail on GPUs too" in vetted.output


def test_a_script_that_makes_no_group_is_no_pass(vet):
    vetted = vet("train.py", source="print('hello')")
    assert vetted.status == 2
    assert "made no process group" in vetted.output
    assert {each["outcome"] for each in vetted.document["checks"]} == {"not checked"}


def test_a_run_that_takes_too_much_memory_is_ended(vet):
    source = "import time, torch\nweights = [torch.ones(2**25) for _ in range(8)]\ntime.sleep(60)"
    vetted = vet("--memory", "1.5", "train.py", source=source)
    assert vetted.status == 2
    assert "limit of 1.5 GB of memory" in vetted.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script at missing.py"),
        (["-m", "job.py!"], "is not a module's name"),
        (["--ignore", "no-setepoch", "job.py"], "Did you mean no-set-epoch?"),
        (["--nproc", "1", "job.py"], "--nproc"),
        (["--memory", "nan", "job.py"], "--memory must be a positive number"),
        (["--config", "job.py", "job.py"], "job.py"),
        (["--json", "job.py", "job.py"], "is one of the files to read"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(vet, arguments, message):
    vetted = vet(*arguments)
    assert vetted.status == 2
    assert message in vetted.errors
    assert "starting" not in vetted.errors
