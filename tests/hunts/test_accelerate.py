"""Each check of the hunt fails on a fault, planted or accelerate's own, and passes without."""

import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.hunting.space import Space
from distrepro.hunting.triage import Triage

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("accelerate hunt")]

SECONDS = 120
PLANT = """
import inspect, operator, sys, textwrap
import accelerate

def fix():
    owner, name = operator.attrgetter({owner!r})(accelerate), {name!r}
    function = getattr(owner, name)
    source, made = textwrap.dedent(inspect.getsource(function)), {{}}
    assert {old!r} in source
    exec(source.replace({old!r}, {new!r}), vars(sys.modules[function.__module__]), made)
    setattr(owner, name, made[name])
"""
SHARDING = "data_loader.BatchSamplerShard._iter_with_no_split"
SEEDING = "data_loader.SeedableRandomSampler.__iter__"
SEEDABLE = {"order": "shuffle", "use_seedable_sampler": True}
ACCUMULATING = {"accumulation_steps": 2, "model": True}


@pytest.fixture(scope="module")
def runner(runner_of):
    return runner_of("accelerate", "1.16.0")


@pytest.fixture(scope="module")
def cases():
    return [case for case in load_catalog().cases.values() if case.package == "accelerate"]


@pytest.mark.parametrize(
    "options",
    [
        {
            "ranks": 3,
            "leftover": 1,
            "gather_for_metrics": "batch",
            "len": True,
            "totals": True,
            **ACCUMULATING,
        },
        {"batching": "ragged", "len": True, "evaluation": "whole", "split_input": "matrix"},
        {"dataset": "stream", "leftover": 1, "resume": "skip", "gather_for_metrics": "objects"},
        {"leftover": 3, "drop_last": True, "resume": "state_dict", "repeated": True},
        {"resume": "state_dict", "stop": "last batch", "dataset_state": True},
        {"ranks": 3, "split_batches": True, "model": True, "resume": "save_state"},
        {"resume": "save_state", "set_epoch": "loader", "stop_epoch": 1, **SEEDABLE, **ACCUMULATING},
    ],
)
def test_sound_examples_pass(runner, options):
    outcome = runner.run(options, SECONDS)
    assert outcome.kind == "passed", outcome.evidence


@pytest.mark.parametrize(
    ("cause", "options", "where", "old", "new"),
    [
        ("an epoch has the wrong samples", {}, SHARDING, "== self.process_index", "== 0"),
        ("an epoch repeats samples", {}, SHARDING, "yield batch_to_yield", "yield batch_to_yield * 2"),
        ("an epoch has the wrong order", {}, SHARDING, "yield batch_to_yield", "yield batch_to_yield[::-1]"),
        ("uneven batches", {"leftover": 2}, SHARDING, "not self.even_batches", "True"),
        (
            "batches have the wrong size",
            {"dataset": "stream", "dispatch_batches": True, "steps": 5},
            "data_loader.DataLoaderDispatcher._fetch_batches",
            "range(self.state.num_processes)",
            "range(4)",
        ),
        (
            "two epochs have one order",
            SEEDABLE,
            SEEDING,
            "yield from super()",
            "self.generator.manual_seed(1); yield from super(type(self), self)",
        ),
        (
            "the order does not depend on torch's seed",
            {"order": "shuffle"},
            "data_loader.prepare_data_loader",
            "sampler.generator.manual_seed(seed)",
            "sampler.generator.manual_seed(1)",
        ),
        (
            "data_seed does not decide the order",
            {**SEEDABLE, "data_seed": 7},
            "Accelerator.prepare_data_loader",
            "self.dataloader_config.data_seed",
            "None",
        ),
        ("sync_gradients is wrong", ACCUMULATING, "Accelerator._do_sync", "self.step = 0", "self.step += 1"),
        (
            "the weights differ from one process's",
            ACCUMULATING,
            "Accelerator.backward",
            "loss / self.gradient_accumulation_steps",
            "loss",
        ),
        (
            "the resumed epoch has other sync_gradients",
            {"resume": "save_state", "accumulation_steps": 2},
            "Accelerator.load_state",
            'self.step = override_attributes["step"]',
            "pass",
        ),
        (
            "the resumed epoch has other weights",
            {"resume": "save_state", "model": True},
            "Accelerator.load_state",
            "schedulers = self._schedulers",
            "pass",
        ),
        (
            "gather_for_metrics is wrong in the resumed epoch",
            {"resume": "skip", "leftover": 1, "gather_for_metrics": "batch"},
            "data_loader.skip_first_batches",
            "_drop_last=dataloader._drop_last",
            "_drop_last=True",
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_planted_fault_is_found(runner, planted, cause, options, where, old, new):
    owner, _, name = where.rpartition(".")
    # accelerator.py holds the loaders' functions under names of its own.
    owner = "accelerator" if owner == "data_loader" else owner
    outcome = runner.run(options, SECONDS, planted(PLANT.format(owner=owner, name=name, old=old, new=new)))
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("len(loader) is wrong", {"leftover": 1, "split_batches": True, "even_batches": False, "len": True}),
        (
            "len() after skip_first_batches is wrong",
            {"dataset": "sized stream", "len": True, "resume": "skip"},
        ),
        ("end_of_dataloader is wrong", {"evaluation": "left early"}),
        ("total_batch_size is wrong", {"dataset": "stream", "dispatch_batches": False, "totals": True}),
        ("the resumed epoch has other samples", {"dispatch_batches": True, "resume": "skip"}),
        ("the epoch after a resume has other samples", {"order": "by epoch", "resume": "skip"}),
        ("split_between_processes changes its input", {"split_input": "dict"}),
    ],
)
def test_a_fault_of_the_release_is_found(runner, cause, options):
    outcome = runner.run(options, SECONDS)
    assert (outcome.kind, outcome.cause) == ("silent", cause), outcome.evidence


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (3996, {**SEEDABLE, "resume": "save_state", "stop": "between epochs", "stop_epoch": 1}),
        (4165, {"dataset_state": True, "use_stateful_dataloader": True, "resume": "save_state"}),
        (4195, {"order": "shuffle", "resume": "state_dict", "stop_epoch": 1}),
        ("partial-sampler-metrics", {"order": "subset", "gather_for_metrics": "batch"}),
        ("split-dispatch-resume", {"split_batches": True, "dispatch_batches": True, "resume": "state_dict"}),
        ("dispatch-dataset-state", {"dataset": "stream", "dataset_state": True, "resume": "state_dict"}),
        (
            4359,
            {
                "dataset": "sized stream",
                "dispatch_batches": False,
                "leftover": 1,
                "gather_for_metrics": "batch",
            },
        ),
    ],
)
def test_an_open_case_is_met_and_goes_away_with_its_fix(runner, cases, name, options):
    fix = [case for case in cases if case.id == f"accelerate-{name}"]
    assert [runner.run(options, SECONDS, fixes).kind for fixes in ([], fix)] == ["silent", "passed"]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_loader_workers_run_whichever_way_the_platform_starts_processes(runner, planted, method):
    default = planted(
        f"import multiprocessing\ndef fix(): multiprocessing.set_start_method({method!r}, True)"
    )
    for options in ({"dataset": "stream", "resume": "skip"}, {"resume": "state_dict"}):
        outcome = runner.run({"num_workers": 1, **options}, SECONDS, default)
        assert outcome.kind == "passed", outcome.evidence


def test_our_fixes_break_no_example(runner, cases):
    triage = Triage(Space(runner.space), runner.run, cases, guards_fixes=True)
    outcomes = [triage.attempt(triage.space.draw(f"guard/{number}"), patience=10) for number in range(15)]
    assert [each for each in outcomes if each.kind not in ("passed", "upstream")] == []
    assert sum(each.kind == "passed" for each in outcomes) >= 5
