import contextlib
import json
import shlex
import socket
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from distrepro.cli import hunt as hunt_command
from distrepro.cli import main
from distrepro.configurations import accelerate_file, deepspeed_file
from distrepro.configurations.reading import read_configuration
from distrepro.errors import UserError
from distrepro.hunting.configurations import deepspeed_plan
from distrepro.hunting.configurations.planning import plan_for
from distrepro.hunting.configurations.plans import Open, Plan, Use, fitted
from distrepro.hunting.example import Option
from distrepro.hunting.faults import Origin
from distrepro.hunting.hunter import Hunter
from distrepro.hunting.outcomes import ExampleOutcome
from distrepro.hunting.report import HuntReport
from distrepro.hunting.search import GRACE_SECONDS
from distrepro.hunting.space import Space

ZERO2 = {"zero_optimization": {"stage": 2}}
DDP = "distributed_type: MULTI_GPU\n"
MADE_UP_OPTIONS = {
    **dict.fromkeys(deepspeed_plan.OPTIONS.values(), Option(False, True, setting=True)),
    **dict.fromkeys(["accumulation", "gradient_accumulation_steps", "stage"], Option(1, 2, 3, setting=True)),
    "fp16": Option(False, True, setting=True, chance=0),
    "strategy": Option("ddp", "fsdp", setting=True),
    "reshard_after_forward": Option(None, True, setting=True),
}


def run(*words):
    return CliRunner().invoke(main, ["hunt", *map(str, words)], catch_exceptions=False)


def write(content, folder=Path()):
    path = folder / ("ds.json" if isinstance(content, dict) else "job.yaml")
    path.write_text(json.dumps(content) if isinstance(content, dict) else content)
    return path


def listed(output):
    """The lines under each heading of the answer."""
    block = output.partition("The settings of ")[2].partition("\n\n")[0]
    classes = {}
    for line in block.splitlines()[1:]:
        if line.startswith(" "):
            classes[next(reversed(classes))].append(line.strip())
        else:
            classes[line.removesuffix(":")] = []
    return classes


@pytest.fixture
def made_up(tmp_path, monkeypatch):
    """No rank starts. Each hunt's examples end as `counts` says, and read every option but the `unread`."""
    monkeypatch.chdir(tmp_path)
    hunts = SimpleNamespace(counts={"passed": 5}, unread=(), unconfirmed=0, missing=(), started=[])

    def in_existing(hunter, hunt, interpreter, words):
        hunts.started.append((hunt.name, hunter._settings.budget))
        held = hunter._settings.hold(hunt.name, MADE_UP_OPTIONS)
        report = HuntReport(hunt, 0, "1.0", space=Space(MADE_UP_OPTIONS, held))
        hunter.reports.append(report)
        if hunt.name in hunts.missing:
            report.obstacle, report.is_installed = f"it needs {hunt.package}", False
            return
        found, origin = report.findings, Origin("error", "a cause")
        found.counts, found.unconfirmed_count = Counter(hunts.counts), hunts.unconfirmed
        found.deciding = Counter(hunts.counts, unconfirmed=hunts.unconfirmed)
        found.first_of_kind = {
            kind: ExampleOutcome({}, kind, origin, "its own words") for kind in hunts.counts
        }
        read = MADE_UP_OPTIONS.keys() - hunts.unread if found.counts["passed"] else ()
        found.exercised = {(name, value) for name in read for value in report.space.values_of(name)}

    monkeypatch.setattr(Hunter, "in_existing", in_existing)
    return hunts


def test_every_setting_is_in_one_class(made_up):
    made_up.unread = ["reduce_scatter"]
    content = {
        "zero_optimization": {"stage": 2, "reduce_scatter": True, "overlap_comm": "auto"},
        "gradient_accumulation_steps": 16,
        "fp16": {"enabled": True},
        "comet": {"api_key": "s3cret"},
        "\x1b[2J[bold]\n": 1,
    }
    done = run("--config", write(content))
    assert listed(done.stdout) == {
        "exercised": ["zero_optimization.stage = 2"],
        "exercised with a change": [
            "zero_optimization.overlap_comm = auto (the script decides it: ran as false, true)",
            "gradient_accumulation_steps = 16 (ran as 3)",
        ],
        "not exercised": [
            "it took effect in no example, as when it is for another stage or precision",
            "zero_optimization.reduce_scatter = true",
            "the hunt cannot run it on this release, and ran without it",
            "fp16.enabled = true",
            "it does not bear on what training computes",
            "comet.api_key",
            "distrepro does not know it",
            '"\\u001b[2J[bold]\\n"',
        ],
    }
    assert done.stdout.splitlines()[-1] == (
        "No fault was found in 5 ordinary examples with a tiny model on CPU with gloo. "
        "That says nothing of the 4 settings not exercised."
    )
    assert done.exit_code == 0


@pytest.mark.parametrize(
    ("content", "ending", "status", "words"),
    [
        (ZERO2, {"counts": {"refused": 9}}, 2, "refused this configuration: its own words\nNothing is known"),
        (ZERO2, {"counts": {"skipped": 9}}, 2, "cannot run this configuration: a cause\nNothing is known"),
        (
            ZERO2,
            {"counts": {"needs a GPU": 9}},
            2,
            "needs a GPU for this configuration: its own words\nNothing",
        ),
        (ZERO2, {"missing": ["deepspeed"]}, 2, "the deepspeed hunt did not run"),
        (ZERO2, {"unconfirmed": 1}, 2, "but 1 failed and were not seen to fail again."),
        (ZERO2, {"counts": {"passed": 9, "cut off": 1, "slow": 1}}, 2, "but 2 did not end."),
        (ZERO2, {"counts": {"passed": 1, "unfit": 2}}, 0, "but 2 did not fit this release."),
        (DDP, {"missing": ["accelerate"]}, 0, "but accelerate on accelerate 1.0 decided nothing."),
        (DDP, {"missing": ["fsdp"]}, 2, "but fsdp on torch 1.0 decided nothing."),
        ("distributed_type: FSDP", {}, 2, "was not tested: it asks for FSDP1"),
        ("distributed_type: NO", {}, 2, "was not tested: it trains in one process."),
        ("distributed_type: XLA", {}, 2, "was not tested: no hunt runs the distributed_type XLA."),
    ],
)
def test_no_all_clear_without_the_evidence(made_up, content, ending, status, words):
    vars(made_up).update(ending)
    done = run("--config", write(content))
    assert (done.exit_code, words in done.stdout, "No fault" in done.stdout) == (status, True, False)
    assert status == 0 or "The answer is incomplete" in done.stdout or "exercised" not in listed(done.stdout)


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [(ZERO2, [], ["deepspeed"]), (DDP, [], ["fsdp", "accelerate"]), (DDP, ["accelerate"], ["accelerate"])],
)
def test_the_file_selects_the_hunts_and_they_share_two_minutes(made_up, content, names, expected):
    done = run(*names, "--config", write(content))
    assert ("torch itself trained" in done.stdout) == ("fsdp" in expected)
    assert [name for name, _ in made_up.started] == expected
    for imports in (1, 25):
        assert sum(imports + each.after(imports).seconds + GRACE_SECONDS for _, each in made_up.started) < 120


def test_bad_input_starts_nothing(made_up):
    write(ZERO2), write(DDP)
    Path("bad.json").write_text('{"zero_optimization": {"stage": "\\u001b[2J"}}')
    for words, message in {
        "--config missing.json": "cannot read missing.json",
        "--config bad.json": 'stage must be a whole number from 0 to 3, not "\\u001b',
        "fsdp --config ds.json": "nothing for the fsdp hunt; it selects deepspeed",
        "--config job.yaml --versions 1.0": "`hunt fsdp` or `hunt accelerate`",
        "--config ds.json --example {}": "either --config or --example",
        "--config ds.json --guard-fixes": "either --config or --guard-fixes",
        "--config ds.json --json ds.json": "is one of the files to read",
    }.items():
        done = run(*words.split())
        assert (done.exit_code, message in done.stderr, done.stdout) == (2, True, ""), words
    assert not made_up.started


# Real hunts


def really_hunted(*words, **model):
    """The model and the calls are the plainest but for `model`, so there is nothing to draw or to shrink."""
    reports, print_answer, hold = [], hunt_command.print_answer, Plan.hold

    def hold_everything(plan, hunt, options):
        return {name: each.values[0] for name, each in options.items()} | hold(plan, hunt, options) | model

    def keep_reports(configuration, plan, given):
        reports.extend(given)
        print_answer(configuration, plan, given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hunt_command, "print_answer", keep_reports)
        patch.setattr(Plan, "hold", hold_everything)
        done = run(*words)
    print(done.output)
    return done, reports[0]


def uses_of_every_key(folder, spellings, around):
    """What the plans ask for, with each key in turn at each of many values."""
    values = [
        True,
        False,
        0,
        1,
        2,
        3,
        5e8,
        "auto",
        "no",
        "none",
        "cpu",
        "nvme",
        "fp32",
        "bf16",
        "fp16",
        "fp8",
    ]
    values += ["mean", "sum", "Adam", "AdamW", "Adagrad", "SGD", "WarmupLR", "WarmupDecayLR", "OneCycle"]
    values += ["WarmupCosineLR", "NO_WRAP", "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "HYBRID_SHARD"]
    for name in spellings:
        for value in values:
            content = place = json.loads(json.dumps(around))
            *sections, last = name.split(".")
            for section in sections:
                place = place.setdefault(section, {})
            place[last] = value
            with contextlib.suppress(UserError):
                plan = plan_for(read_configuration(write(content, folder)))
                yield from (use for use in (*plan.implied, *plan.uses.values()) if isinstance(use, Use))


def lacking(uses, options):
    """What the hunt has no value for, on any processor."""
    plain = {name: Option(*option.values) for name, option in options.items()}
    asked = {(use.option, use.value) for use in uses if use.option}
    return {(name, value) for name, value in asked if fitted(value, plain[name]) is Open.NOT_OFFERED}


@pytest.mark.releases
def test_deepspeed_loses_gradients_and_touches_nothing_that_the_file_names(tmp_path):
    named = tmp_path / "named"
    named.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        monitor = {"enabled": True, "output_path": str(named)}
        content = {
            "zero_optimization": {
                "stage": 1,
                "overlap_comm": True,
                "reduce_bucket_size": 5e8,
                "offload_param": {"device": "nvme", "nvme_path": str(named)},
            },
            "gradient_accumulation_steps": 8,
            "steps_per_print": 1,
            "csv_monitor": monitor,
            "tensorboard": monitor,
            "flops_profiler": {"enabled": True, "output_file": str(named / "flops")},
            "wandb": {"enabled": True, "project": f"http://{host}:{port}"},
        }
        write(content, tmp_path)
        job = f"""
            distributed_type: DEEPSPEED
            deepspeed_config: {{deepspeed_config_file: ds.json}}
            num_processes: 2
            num_machines: 2
            main_process_ip: {host}
            main_process_port: {port}
        """
        words = ["--versions", "==0.20.3", "--examples", 1, "--seed", 1, "--json", tmp_path / "found.json"]
        done, report = really_hunted(
            "--config", write(job, tmp_path), *words, sometimes_used="first_micro_batch"
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not list(named.iterdir())
    assert done.exit_code == 1
    assert "zero_optimization.overlap_comm = true" in listed(done.stdout)["exercised"]
    assert "may not train correctly" in done.stdout.splitlines()[-1]

    (found,) = json.loads((tmp_path / "found.json").read_text())["candidates"]
    assert found["kind"] == "silent"
    assert {"stage": 1, "overlap_comm": True, "gradient_accumulation_steps": 3}.items() <= found[
        "options"
    ].items()
    *start, example = shlex.split(found["command"])
    assert "--config" not in start
    assert Space(report.space.options).checked(json.loads(example)) == found["options"]

    uses = [
        *uses_of_every_key(tmp_path, deepspeed_file.SPELLINGS, {"train_batch_size": 2}),
        *uses_of_every_key(tmp_path, accelerate_file.SPELLINGS, {"distributed_type": "DEEPSPEED"}),
    ]
    assert lacking(uses, report.space.options) == {("grad_accum_dtype", "fp16")}
    assert {use.option for use in uses} >= set(deepspeed_plan.OPTIONS.values())


@pytest.mark.usefixtures("real_ranks")
def test_fsdp2_runs_with_the_files_settings(tmp_path):
    job = """
        distributed_type: FSDP
        mixed_precision: bf16
        num_processes: 2
        fsdp_config:
          fsdp_version: 2
          fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
          fsdp_reshard_after_forward: false
    """
    done, report = really_hunted("--config", write(job, tmp_path), "--examples", 1, "--seed", 1)
    assert done.exit_code == 0
    assert listed(done.stdout)["exercised"] == [
        "mixed_precision = bf16",
        "num_processes = 2",
        "fsdp_config.fsdp_version = 2",
        "fsdp_config.fsdp_auto_wrap_policy = TRANSFORMER_BASED_WRAP",
        "fsdp_config.fsdp_reshard_after_forward = false",
    ]
    assert "accelerate did not run" in done.stdout

    sharded = {"parallelism_config_dp_shard_size": 2}
    arounds = [{"fsdp_config": {"fsdp_version": 2}, "parallelism_config": each} for each in ({}, sharded)]
    for around in ({}, *arounds):
        uses = uses_of_every_key(tmp_path, accelerate_file.SPELLINGS, {"distributed_type": "FSDP", **around})
        assert not lacking(uses, report.space.options)


@pytest.mark.releases
@pytest.mark.parametrize(("precision", "case"), [("bf16", "deepspeed-7837"), ("fp16", "deepspeed-8393")])
def test_stage_0_in_half_precision_names_its_bug_and_the_patch(tmp_path, precision, case):
    content = {"zero_optimization": {"stage": 0}, precision: {"enabled": True}}
    done = run("--config", write(content, tmp_path), "--versions", "==0.18.4", "--examples", 1, "--seed", 1)
    assert done.exit_code == 1
    assert f'distrepro_fixes.apply("{case}")' in done.stdout.partition("distrepro vet")[0]
    assert done.stdout.splitlines()[-1].startswith("This configuration may not train correctly")


@pytest.mark.releases
@pytest.mark.parametrize(("scale", "exit_code"), [(1, 0), (2, 1)])
def test_fp16_without_zero_is_blamed_only_if_it_scales_the_loss(tmp_path, scale, exit_code):
    content = {"fp16": {"enabled": True, "loss_scale": scale}, "train_batch_size": 8}
    options = ["--versions", "==0.20.3", "--examples", 8, "--seed", 1, "--ignore", "deepspeed-step-at-start"]
    done = run("--config", write(content, tmp_path), *options)
    assert done.exit_code == exit_code, done.stdout
    assert ("deepspeed-8393" in done.stdout) == bool(exit_code)
