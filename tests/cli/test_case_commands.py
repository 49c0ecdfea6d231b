"""check, list, show and new."""

import subprocess
import sys
import venv

import pytest
from click.testing import CliRunner

from distrepro.cases.catalog import load_catalog
from distrepro.cli import main
from distrepro.results import storage


def distrepro(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("trigger", "verdict", "status"),
    [
        ("assert rank, 'BUG'", "affected", 1),
        ("dist.barrier()", "not-affected", 0),
        ("1 / 0", "inconclusive", 2),
    ],
)
def test_check(write_case, toy, tmp_path, monkeypatch, trigger, verdict, status):
    monkeypatch.setenv("PYTHONPATH", str(toy))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_case(tmp_path, "1", trigger)
    done = distrepro("check", "--cases", tmp_path, "--case", "toy-1", "--json", tmp_path / "found.json")
    assert (done.exit_code, verdict in done.stdout) == (status, True)
    (result,) = storage.load(tmp_path / "found.json")
    assert (result.verdict, result.command.endswith("--backend gloo")) == (verdict, True)
    assert {"torch", "numpy"} <= result.environment.keys()


def test_check_excuses_a_world_size_but_not_a_lack_of_gpus(write_case, toy, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(toy))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_case(tmp_path, "absent", "1 / 0", component=["toy:Gone"], framework="jax")
    write_case(tmp_path, "wide", "1 / 0", world_sizes=[4])
    chosen = ["check", "--cases", tmp_path, "--case", "toy-absent", "--case", "toy-wide"]
    assert [distrepro(*chosen, "--backend", backend).exit_code for backend in ("gloo", "nccl")] == [0, 2]


@pytest.mark.usefixtures("real_ranks")
def test_check_on_an_empty_environment_decides_nothing(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = distrepro("check", "--python", tmp_path)
    assert done.exit_code == 2
    assert done.stdout == ""
    assert (
        "pip install accelerate"
        in distrepro("check", "--python", tmp_path, "--case", "accelerate-4359").stdout
    )
    assert "none of the cases' packages is installed" in done.stderr


@pytest.mark.usefixtures("real_ranks")
def test_check_leaves_out_what_is_not_installed_and_ends_with_what_to_do():
    done = distrepro("check", "--feature", "collectives", "--backend", "gloo")
    table, _, ending = done.stdout.partition("\n\nKnown bugs, the worst first:\n")
    assert ("torch-192920" in table, "deepspeed" in table, "torch-139735" in table) == (True, False, False)
    assert (done.exit_code, '    distrepro_fixes.apply("torch-192920")\n' in ending) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--case", "accelerate-4395"], "Did you mean accelerate-4359?"),
        (["show", "deepsped-8298"], "Did you mean deepspeed-8298?"),
        (["check", "--case", "jax-24576", "--feature", "zero3"], "none of those cases has the feature"),
        (["check", "--nproc", "0"], "from 1 to 64"),
        (["check", "--python", "nowhere"], "there is no Python at nowhere"),
        (["check", "--python", "false"], "does not run as a Python"),
        (["list", "--cases", "nowhere"], "does not exist"),
        (["new", "../Toy"], "is no case id"),
        (["new", "accelerate-4359"], "is taken by"),
    ],
)
def test_bad_input(arguments, message):
    done = distrepro(*arguments)
    assert done.exit_code == 2
    assert message in done.stderr


def test_list_and_show_import_no_framework():
    code = (
        "import sys; from distrepro.cli import main\n"
        "main(['show', 'deepspeed-8298'], standalone_mode=False)\n"
        "assert not {'torch', 'jax', 'deepspeed'} & set(sys.modules)\n"
        "main(['list'])"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert 'distrepro_fixes.apply("deepspeed-8298")' in output
    assert "fixed in 0.19.6" in output
    assert all(case_id in output for case_id in load_catalog().cases)


def test_a_new_case_says_what_is_missing_and_is_never_overwritten(tmp_path):
    assert distrepro("new", "my-tool-12", "--cases", tmp_path).exit_code == 0
    path = tmp_path / "my_tool_12.py"
    assert 'package="my-tool"' in path.read_text()
    done = distrepro("check", "--cases", tmp_path, "--case", "my-tool-12")
    assert done.exit_code == 2
    for missing in (
        "symptom is still to be written",
        "control is empty",
        "trigger is empty",
        "no description",
    ):
        assert missing in done.stderr
    path.write_text("mine")
    assert distrepro("new", "my-tool-12", "--cases", tmp_path).exit_code == 2
    assert path.read_text() == "mine"


def test_an_exported_script_gives_its_own_name(tmp_path):
    assert distrepro("export", "deepspeed-8312", "-o", tmp_path / "report.py").exit_code == 0
    assert "torchrun --nproc-per-node 2 report.py" in (tmp_path / "report.py").read_text()
