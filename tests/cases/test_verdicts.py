"""Verdicts cannot be fooled. Every case here runs on real ranks."""

import sys
import textwrap
from dataclasses import replace

import pytest

from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.cases.script import Script
from distrepro.ranks.interpreter import Interpreter
from distrepro.ranks.options import RankOptions

pytestmark = pytest.mark.xdist_group("verdicts")

BUG = "assert rank == 0, 'BUG'\ndist.barrier()"
FIXABLE = {"imports": "import toy", "trigger": "assert toy.WORKS, 'BUG'"}
HANG = "time.sleep(1000) if rank else dist.barrier()"
HANG_CASE = {"kind": "hang", "timeout": 0.5}
STAGES = {"arguments": "rank, stage", "variants": {"stage": [1, 2]}}
RESIZED = "assert_resume_matches(lambda _: 'same', lambda _: 'BUG' if rank == 2 else 'same', world_size=3)"
UNWAITED = "total = torch.ones(2)\nwork = dist.all_reduce(total, async_op=True)\ntotal.sum()\nwork.wait()"
RACY = "path = __file__ + '.count'\nif rank == 0:\n    open(path, 'a').write('x')\n    "


@pytest.fixture(scope="module")
def runner():
    with CaseRunner(RankOptions(backend="gloo"), print) as runner:
        yield runner


@pytest.fixture
def run(runner, write_case, toy, tmp_path):
    def run(**case):
        return runner.run(
            read_case(write_case(tmp_path, "1", **case)), Interpreter(sys.executable, (str(toy),))
        )

    return run


@pytest.mark.parametrize(
    ("case", "detail"),
    [
        ({"trigger": BUG, "symptom": "BUG$"}, "rank 1 failed: AssertionError: BUG"),
        ({"trigger": "rank and os.abort()", "symptom": "SIGABRT"}, "rank 1 died: SIGABRT"),
        ({"trigger": HANG, "symptom": "waiting in barrier", **HANG_CASE}, "hang: ranks 0, 1"),
        ({"trigger": "assert stage == 1, 'BUG'", **STAGES}, "BUG [stage=2]"),
        ({"trigger": "assert stage == 1, 'BUG'\n1 / 0", **STAGES}, "BUG [stage=2]"),
        (
            {"trigger": RACY + "assert os.path.getsize(path) != 2, 'BUG'", "repeat": 3},
            "runs disagree, 1 of 3",
        ),
        ({"trigger": RESIZED}, "rank 2: got 'BUG'"),
        ({"trigger": UNWAITED, "symptom": "^race: ", "check_races": True}, "read float32[2] with sum"),
    ],
    ids=[
        "assertion",
        "crash",
        "declared hang",
        "one variant",
        "beside an undecided variant",
        "racy",
        "resized",
        "used before the wait",
    ],
)
def test_affected(run, case, detail):
    result = run(**case)
    assert (result.verdict, result.version, result.world_size) == ("affected", "1.5", 2)
    assert detail in result.detail


@pytest.mark.parametrize(
    ("case", "detail"),
    [
        ({"trigger": "1 / 0"}, "failed: ZeroDivisionError"),
        ({"trigger": "assert 1 / 0, 'BUG'"}, "without the symptom"),
        ({"trigger": "print('BUG'); 1 / 0"}, "without the symptom"),
        ({"trigger": BUG, "control": BUG}, "the control failed: rank 1 failed"),
        ({"trigger": BUG, "imports": "import toy.broken"}, "an import failed: ModuleNotFoundError"),
        ({"trigger": BUG, "imports": "import undeclared"}, "name it in `requires`"),
        ({"trigger": "import BUG"}, "ModuleNotFoundError: No module named 'BUG'"),
        ({"trigger": BUG, "rest": "raise ValueError('BUG')"}, "the control failed"),
        ({"trigger": BUG, "component": ["toy.broken:Part"]}, "a_dependency_that_is_missing"),
        ({"trigger": BUG, "component": ["toy:Gone", "toy:Prat"]}, "Did you mean toy:Part"),
        ({"trigger": HANG, "symptom": "barrier", "timeout": 2}, "without the symptom: hang"),
        ({"trigger": "time.sleep(1000), 'BUG'", **HANG_CASE}, "without the symptom: hang"),
        ({"trigger": "os._exit(0)"}, "exit code 0 before it had finished"),
        ({"trigger": "raise SystemExit(0)"}, "SystemExit"),
        ({"trigger": "os._exit(3) if rank else dist.barrier()", "symptom": "RuntimeError"}, "exit code 3"),
        ({"trigger": "yield 1"}, "must be a plain function"),
        ({"trigger": "raise NotOffered('late')"}, "NotOffered"),
        ({"trigger": "assert stage == 1", **STAGES}, "[stage=2]"),
        ({"trigger": RACY + "1 / (os.path.getsize(path) - 2)", "repeat": 3}, "runs disagree, 1 of 3"),
        ({"trigger": BUG, "world_sizes": [4]}, "proven on 4 ranks, not on 2"),
        (
            {"trigger": BUG, "requires": ["nowhere>=2"], "component": ["toy:Gone"]},
            "not installed: pip install 'nowhere>=2'",
        ),
        ({"trigger": BUG, "requires": ["pytest<2"]}, "not installed: pip install 'pytest<2'"),
        ({"trigger": BUG, "package": "nowhere"}, "not installed: pip install nowhere"),
        ({"trigger": "raise OSError(24, os.strerror(24))", "symptom": "OSError"}, "Too many open files"),
        ({"trigger": UNWAITED, "check_races": True}, "without the symptom: race"),
    ],
    ids=[
        "unrelated exception",
        "symptom in the source line",
        "symptom in the output",
        "failed control",
        "import error",
        "undeclared requirement",
        "import error with the symptom",
        "error while loading",
        "component that does not import",
        "misspelt component",
        "undeclared hang",
        "another hang",
        "silent exit",
        "SystemExit",
        "a peer's connection error",
        "generator",
        "trigger not offered",
        "undecided variant",
        "racy without the symptom",
        "world size",
        "missing requirement",
        "old requirement",
        "missing package",
        "out of descriptors",
        "a race that is not the symptom",
    ],
)
def test_inconclusive(run, case, detail):
    result = run(**case)
    assert (result.verdict, result.fix) == ("inconclusive", "none")
    assert detail in result.detail


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({"trigger": "dist.barrier()"}, "not-affected"),
        (
            {
                "trigger": "assert component is toy.Part",
                "imports": "import toy",
                "arguments": "component",
                "component": ["toy.gone:Part", "toy:Gone", "toy:Part"],
            },
            "not-affected",
        ),
        (
            {"trigger": "assert stage == 1, 'BUG'", "control": "if stage == 2: raise NotOffered", **STAGES},
            "not-affected",
        ),
        (
            {"trigger": BUG, "component": ["toy.gone.deeper:Part", "toy:Gone"], "imports": "import toy.gone"},
            "absent",
        ),
        ({"trigger": BUG, "control": "raise NotOffered('too old')"}, "absent"),
    ],
    ids=["both pass", "moved component", "variant left out", "no component", "nothing offered"],
)
def test_clear(run, case, verdict):
    assert run(**case).verdict == verdict


@pytest.mark.parametrize(
    ("fix", "outcome"),
    [("toy.WORKS = True", "holds"), ("pass", "broken"), ("1 / 0", "broken"), (None, "none")],
)
def test_the_fix(run, fix, outcome):
    result = run(**FIXABLE, rest=f"def fix(): {fix}" if fix else "")
    assert (result.verdict, result.fix) == ("affected", outcome)


def test_a_fix_that_harms_a_clear_release_is_broken(run):
    result = run(imports="import toy", trigger="assert not toy.WORKS", rest="def fix(): toy.WORKS = True")
    assert (result.verdict, result.fix) == ("not-affected", "broken")


def test_a_fix_that_destroys_what_the_control_uses_is_broken(run):
    result = run(**FIXABLE, control="toy.Part()", rest="def fix(): toy.WORKS, toy.Part = True, None")
    assert (result.verdict, result.fix) == ("affected", "broken")
    assert result.fix_detail.startswith("the control failed: rank ")


@pytest.mark.parametrize(
    ("case", "outcome", "detail"),
    [
        ({"rest": "def workaround(rank): assert not toy.WORKS", "workaround": "Do so."}, "holds", ""),
        ({"rest": "def workaround(rank): assert not rank, 'No'", "workaround": "Do so."}, "broken", ": No"),
        ({"workaround": "Do so."}, "", ""),
        ({"rest": "def workaround(anything): 1 / 0"}, "", ""),
        ({"rest": "def workaround(): 1 / 0", "workaround": "Do so.", "trigger": "toy.Part()"}, "", ""),
        (
            {"rest": "def workaround(stage): assert stage == 2", "workaround": "Do so.", **STAGES}
            | {"trigger": "assert stage == 1, 'BUG'"},
            "holds",
            "",
        ),
    ],
    ids=["sound", "fails on a rank", "only advice", "only a helper", "no bug", "only affected variants"],
)
def test_the_workaround(run, case, outcome, detail):
    result = run(**{**FIXABLE, **case})
    assert result.verdict == ("not-affected" if case.get("trigger") == "toy.Part()" else "affected")
    assert (result.workaround, detail in result.workaround_detail) == (outcome, True)


def test_the_workaround_runs_without_the_fix(run):
    rest = "def fix(): toy.WORKS = True\ndef workaround(): trigger(0)"
    result = run(**FIXABLE, rest=rest, workaround="Hope.")
    assert (result.fix, result.workaround) == ("holds", "broken")


def test_each_distinct_control_runs_once_with_the_fix(runner, write_case, toy, tmp_path):
    control = "rank or open(__file__ + '.log', 'a').write(f'{stage} {toy.WORKS}\\n')"
    variants = {"stage": [1, 2], "size": [1, 2]}
    fix = "def fix(): toy.WORKS = True"
    path = write_case(
        tmp_path, "1", control=control, arguments="rank, stage", variants=variants, rest=fix, **FIXABLE
    )
    result = runner.run(read_case(path), Interpreter(sys.executable, (str(toy),)))
    log = path.with_suffix(".py.log").read_text().splitlines()
    assert (result.fix, log) == ("holds", ["1 False", "2 False", "1 True", "2 True"])


@pytest.mark.parametrize(
    ("control", "outcome"), [("assert component", "holds"), ("component.gone", "broken")]
)
def test_a_replacement_runs_the_control_too(run, control, outcome):
    case = {"id": "maxtext-4122", "package": "nowhere", "framework": "jax", "component": ["nowhere:Part"]}
    assert run(**case, arguments="component", control=control, trigger="assert component").fix == outcome


@pytest.mark.parametrize("step", ["control", "trigger"])
def test_an_import_that_fails_in_a_step_is_an_obstacle_and_is_named(run, step):
    code = "try:\n    import toy.broken\nexcept ImportError:\n    raise RuntimeError('see above')"
    result = run(**{"trigger": BUG, step: code})
    assert (result.verdict, result.obstacle) == ("inconclusive", "import")
    assert "No module named 'a_dependency_that_is_missing'" in result.detail


@pytest.fixture
def run_in_turn(runner, write_case, tmp_path):
    """Runs cases one after another on one folder of modules, as `check` does on an environment."""

    def run(modules, *cases):
        site = tmp_path / "site"
        site.mkdir()
        for name, text in modules.items():
            (site / f"{name}.py").write_text(text)
        files = [read_case(write_case(tmp_path, str(number), **case)) for number, case in enumerate(cases)]
        return [runner.run(file, Interpreter(sys.executable, (str(site),))).verdict for file in files]

    return run


def test_an_import_that_failed_does_not_succeed_for_the_next_case(run_in_turn):
    toy = "import sys\nif not hasattr(sys, 'tried'):\n    sys.tried = True\n    raise ImportError"
    assert run_in_turn({"toy": toy}, *[{"trigger": "dist.barrier()"}] * 2) == ["inconclusive"] * 2


def test_one_packages_import_does_not_reach_anothers_case(run_in_turn):
    first = {"trigger": "dist.barrier()"}
    second = {
        "package": "other",
        "imports": "import sys",
        "trigger": "assert 'toy' not in sys.modules, 'BUG'",
    }
    assert run_in_turn({"toy": "", "other": ""}, first, second) == ["not-affected"] * 2


@pytest.mark.parametrize("how", [{"imports": "import toy, mends"}, {"component": ["mends:toy"]}], ids=str)
def test_one_cases_imports_do_not_reach_the_next(run_in_turn, how):
    modules = {"toy": "WORKS = False", "mends": "import toy\ntoy.WORKS = True"}
    verdicts = run_in_turn(modules, FIXABLE, {**FIXABLE, **how}, FIXABLE)
    assert verdicts == ["affected", "not-affected", "affected"]


def test_only_a_bundled_case_of_torch_starts_with_dynamo_imported(runner, write_case, tmp_path):
    trigger = "assert 'torch._dynamo' in sys.modules, 'BUG'"
    file = read_case(write_case(tmp_path, "1", trigger, imports="import sys", package="torch"))
    files = [replace(file, is_bundled=True), file]
    verdicts = [runner.run(each, Interpreter(sys.executable)).verdict for each in files]
    assert verdicts == ["not-affected", "affected"]


def test_a_bug_that_needs_ranks_to_differ_is_seen(run_in_turn):
    modules = {"toy": "import random\nDRAWN = random.Random().random()"}
    case = {
        "imports": "import toy",
        "trigger": "assert_replicas_agree(toy.DRAWN)",
        "symptom": "replicas differ",
    }
    assert run_in_turn(modules, case) == ["affected"]


def test_a_package_that_reads_its_rank_at_import_gets_the_right_one_in_every_case(run_in_turn):
    toy = "import os\nRANK = int(os.environ.get('RANK', 0))"
    case = {"imports": "import toy", "trigger": "assert toy.RANK == rank, 'BUG'"}
    assert run_in_turn({"toy": toy}, case, case) == ["not-affected"] * 2


def test_a_case_runs_offline_and_with_its_packages_variables(run_in_turn):
    names = ["HF_HUB_OFFLINE", "NO_GCE_CHECK", "HF_DATASETS_OFFLINE"]
    trigger = f"assert [os.environ.get(name) for name in {names}] == ['1', 'true', '1'], 'BUG'"
    assert run_in_turn({"datasets": ""}, {"package": "datasets", "trigger": trigger}) == ["not-affected"]


def test_optimised_python_keeps_the_assertions(write_case, toy, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONOPTIMIZE", "1")
    case = read_case(write_case(tmp_path, "1", BUG))
    with CaseRunner(RankOptions(backend="gloo"), print) as runner:
        result = runner.run(case, Interpreter(sys.executable, (str(toy),)))
    assert result.verdict == "affected"


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("assert rank == 0, 'BUG'", "affected"),
        ("rank and sys.exit('BUG')", "affected"),
        ("print('BUG'); os._exit(rank)", "affected"),
        ("atexit.register(lambda: (print('BUG'), os.abort()))", "affected"),
        ("print('BUG')", "not-affected"),
        ("sys.exit(0) if rank else os._exit(0)", "not-affected"),
        ("assert __name__ == '__main__' and sys.argv == [__file__], 'BUG'", "not-affected"),
        ("assert 1 / 0, 'BUG'", "inconclusive"),
        ("import BUG", "inconclusive"),
        ("assert time.sleep(1000), 'BUG'", "inconclusive"),
        ("atexit.register(os._exit, 3)", "inconclusive"),
        ("BUG BUG", "inconclusive"),
    ],
)
@pytest.mark.usefixtures("real_ranks")
def test_scripts(toy, tmp_path, code, verdict):
    script = tmp_path / "report.py"
    script.write_text(f"import atexit, os, sys, time\nrank = int(os.environ['RANK'])\n{code}\n")
    with CaseRunner(RankOptions(backend="gloo", timeout=1 if "sleep" in code else None), print) as runner:
        result = runner.run(Script.read(script, "BUG", "toy"), Interpreter(sys.executable, (str(toy),)))
    assert (result.case, result.verdict) == ("report", verdict)


@pytest.mark.usefixtures("real_ranks")
def test_a_script_that_hangs(toy, tmp_path):
    script = tmp_path / "report.py"
    code = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank():
            dist.barrier()
    """
    script.write_text(textwrap.dedent(code))
    with CaseRunner(RankOptions(backend="gloo", timeout=8), print) as runner:
        result = runner.run(
            Script.read(script, "waiting in barrier", "toy"), Interpreter(sys.executable, (str(toy),))
        )
    assert result.verdict == "affected"
    assert "rank 0: finished" in result.evidence


@pytest.mark.parametrize(("module", "verdict"), [("gone", "absent"), ("part", "inconclusive")])
def test_in_a_folder_that_does_not_import_only_a_missing_file_is_absent(run, module, verdict):
    assert run(trigger=BUG, component=[f"toy.models.{module}:Engine"]).verdict == verdict
