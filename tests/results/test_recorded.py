"""The recorded results belong to today's cases, and have the boundaries that the upstream reports give."""

from packaging.requirements import Requirement

from distrepro.cases.catalog import load_catalog
from distrepro.hunting.catalog import load_hunts
from distrepro.results.ranges import Runs, by_case, is_open, releases, versions_by_package
from distrepro.results.storage import load_recorded

RECORDED = by_case(load_recorded())
CASES = load_catalog().cases
# case: releases with the bug, and releases without it
KNOWN = {
    "accelerate-3280": ("1.12.0", "1.13.0"),
    "accelerate-3556": ("1.6.0", "1.7.0"),
    "accelerate-3952": ("1.12.0", "1.13.0"),
    "accelerate-3996": ("1.16.0", ""),
    "accelerate-4165": ("1.16.0", ""),
    "accelerate-4195": ("1.16.0", ""),
    "accelerate-4206": ("1.14.0", "1.15.0"),
    "accelerate-4235": ("1.15.0", "1.16.0"),
    "accelerate-4245": ("1.15.0", "1.16.0"),
    "accelerate-4359": ("0.21.0 1.16.0", ""),
    "datasets-8308": ("5.0.0", "5.0.1"),
    "datasets-8568": ("5.0.1", "5.1.0"),
    "deepspeed-7786": ("0.18.4", "0.18.5"),
    "deepspeed-7837": ("0.18.5", "0.18.6"),
    "deepspeed-7981": ("0.18.5 0.18.7 0.18.8 0.18.9", "0.19.0"),
    "deepspeed-7985": ("0.18.9", "0.19.0"),
    "deepspeed-8158": ("0.19.3", "0.19.4"),
    "deepspeed-8279": ("0.19.5", "0.19.6"),
    "deepspeed-8298": ("0.14.4 0.18.9 0.19.5", "0.19.6"),
    "deepspeed-8303": ("0.19.5", "0.19.6"),
    "deepspeed-8312": ("0.14.4 0.19.6", "0.19.7"),
    "deepspeed-8393": ("0.19.5", ""),
    "deepspeed-step-at-start": ("0.14.4 0.16.9", ""),
    "deepspeed-warm-start-undone": ("0.14.4 0.16.9", ""),
    "deepspeed-zero3-empty-parameter": ("0.20.3", ""),
    "flax-2417": ("0.12.12", ""),
    "grain-1178": ("0.2.15", "0.2.16"),
    "grain-shard-remainder": ("0.2.18", "0.2.19"),
    "jax-24576": ("0.4.34 0.4.38", "0.7.0"),
    "jax-34249": ("0.8.1", "0.7.0 0.9.2"),
    "jax-49122": ("0.11.2", "0.12.0"),
    "maxtext-4122": ("0.1.0 0.2.0 0.2.1 0.2.2", "0.2.3 0.2.7"),
    "pytorch-ignite-2803": ("0.4.10", "0.4.11"),
    "pytorch-lightning-21251": ("2.5.6", "2.6.0"),
    "pytorch-lightning-21838": ("2.6.5 2.6.6", ""),
    "torch-144530": ("2.13.0", ""),
    "torch-172288": ("2.13.0", "2.14.1"),
    "torch-185167": ("2.13.0", "2.14.0"),
    "torchdata-1437": ("0.10.1", "0.11.0"),
    "torchdata-1513": ("0.11.0", ""),
    "torchmetrics-3336": ("1.9.0", ""),
    "torchtitan-2318": ("0.2.2", "0.2.1"),
    "torchtitan-3008": ("0.2.2", "0.3.0"),
    "torchtitan-4288": ("0.1.0 0.2.0 0.2.1 0.2.2 0.3.0", ""),
    "transformers-39659": ("4.54.1", "4.55.0"),
    "transformers-40691": ("4.57.6", "5.0.0"),
    "transformers-45349": ("5.2.0 5.5.3", "5.1.0 5.5.4"),
    "transformers-46731": ("5.14.1", "5.15.0"),
    "transformers-47688": ("4.47.0 4.48.0 4.51.3", ""),
    "transformers-48690": ("5.27.1", ""),
    "transformers-48805": ("4.52.4 4.57.6 5.0.0", "4.51.3"),
    "transformers-grouped-order": ("5.27.1", ""),
    "trl-6380": ("0.16.0 1.8.0", "1.9.0"),
    "trl-7310": ("1.13.0", "1.20.0"),
    "webdataset-502": ("1.0.2", ""),
}


def on_each_package(case):
    return [RECORDED[file.package, case] for file in CASES[case].on_each_package()]


def test_boundaries():
    for case, (affected, clear) in KNOWN.items():
        expected = dict.fromkeys(affected.split(), "affected") | dict.fromkeys(clear.split(), "not-affected")
        for results in on_each_package(case):
            verdicts = {str(each.version): each.verdict for each in releases(results) if not each.inferred}
            assert expected.items() <= verdicts.items(), case


def test_each_case_is_proven_from_both_sides_by_its_present_code():
    for case, file in CASES.items():
        for results in on_each_package(case):
            assert {result.digest for result in results} == {file.digest}, f"record {case} again"
            run = [result for result in results if not result.inferred]
            assert any(result.verdict == "affected" for result in run), case
            assert any(r.verdict == "not-affected" or "holds" in (r.fix, r.workaround) for r in run), case
            assert not any("broken" in (result.fix, result.workaround) for result in run), case


def test_an_open_bug_has_a_remedy_and_all_advice_has_been_run():
    for case, file in CASES.items():
        for results in on_each_package(case):
            if file.case.workaround:
                assert Runs(tuple(results)).workaround == "holds", case
            elif is_open(results, intended=bool(file.case.intended)):
                assert Runs(tuple(results)).fix == "holds", case


def test_a_case_is_found_by_a_hunt_of_its_own_package():
    hunts = {(hunt.name, hunt.package) for hunt in load_hunts().values()}
    found = {(file.case.found_by, file.package) for file in CASES.values() if file.case.found_by}
    assert found <= hunts


def test_every_case_was_run_on_every_recorded_release_of_its_package():
    known = versions_by_package(load_recorded())
    for (package, case), results in RECORDED.items():
        assert {each.version for each in releases(results) if not each.inferred} == known[package], case


def test_a_pair_is_on_record_from_both_sides():
    for case, file in CASES.items():
        for needed in map(Requirement, file.case.only_with):
            with_the_bug = [each for each in releases(RECORDED[file.package, case]) if each.affected]
            runs = [result for release in with_the_bug for result in release.results]
            outcomes = {(run.environment[needed.name] in needed.specifier, run.verdict) for run in runs}
            assert outcomes == {(True, "affected"), (False, "not-affected")}, case


def test_four_in_five_silent_bugs_have_a_patch_and_the_others_say_why_not():
    silent = [file for file in CASES.values() if file.case.kind == "silent"]
    assert sum(bool(file.fix) for file in silent) >= 0.8 * len(silent)
    assert [file.id for file in silent if bool(file.fix) == bool(file.case.no_patch)] == []
    assert [file.id for file in CASES.values() if not file.case.features] == []
