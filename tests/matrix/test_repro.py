"""What `repro` runs, in which order, and when it fails."""

from dataclasses import replace

import pytest

from distrepro.cases import reading
from distrepro.cases.catalog import load_catalog
from distrepro.matrix import scheduler
from distrepro.matrix.repro import FIRST, plan_runs
from distrepro.ranks.options import RankOptions
from distrepro.results import storage
from distrepro.results.model import Result

SEEN = Result("toy-1", "toy", "1.0", 2, "affected", "none", "", digest="a")


@pytest.mark.parametrize(
    ("state", "status", "message"),
    [
        ("good", 1, "toy-1 on toy 1.0 is not-affected, and was recorded as affected"),
        ("broken", 1, "toy-1 on toy 1.0 is inconclusive"),
        (None, 2, "toy-1 has no affected release on record"),
    ],
)
def test_repro_fails_unless_it_sees_what_was_recorded(quick, state, status, message):
    quick.index.publish_toys(state or "good")
    storage.save(quick.recorded / "toy.json", [SEEN] if state else [])
    outcome = quick.distrepro("repro", "toy-1", "--recorded", quick.recorded)
    assert (outcome.status, message in outcome.output) == (status, True)


@pytest.mark.parametrize(("fix", "status"), [("holds", 0), ("broken", 1), ("none", 1)])
def test_repro_fails_unless_the_fix_holds(quick, monkeypatch, fix, status):
    class WithFix(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            return replace(super().run(*arguments, **keywords), fix=fix)

    monkeypatch.setattr(scheduler, "CaseRunner", WithFix)
    quick.case.write_text(quick.case.read_text() + "def fix():\n    toy.total = sum\n")
    quick.index.publish_toys("bad")
    storage.save(quick.recorded / "toy.json", [SEEN])
    assert quick.distrepro("repro", "toy-1", "--recorded", quick.recorded).status == status


@pytest.mark.parametrize(("outcome", "status"), [("holds", 0), ("broken", 1), ("", 1)])
def test_repro_fails_unless_the_workaround_holds(quick, monkeypatch, outcome, status):
    class WithWorkaround(scheduler.CaseRunner):
        def run(self, *arguments, **keywords):
            return replace(super().run(*arguments, **keywords), workaround=outcome)

    monkeypatch.setattr(scheduler, "CaseRunner", WithWorkaround)
    source = quick.case.read_text().replace("kind=", 'workaround="Use sum.", kind=')
    quick.case.write_text(source + "def workaround():\n    assert sum([1, 2, 4]) == 7\n")
    quick.index.publish_toys("bad")
    storage.save(quick.recorded / "toy.json", [SEEN])
    assert quick.distrepro("repro", "toy-1", "--recorded", quick.recorded).status == status


@pytest.mark.parametrize(
    ("affected", "clear", "named", "run", "left_out"),
    [
        ("2.12.1 2.13.0 2.16.0", "", False, "2.13.0", "2.16.0"),
        ("2.12.1 2.13.0 2.16.0", "", True, "2.13.0", "2.16.0"),
        ("2.13.0", "2.14.0 2.16.0", False, "2.13.0", "2.14.0"),
        ("2.12.1", "2.13.0", False, "", "2.12.1 2.13.0"),
        ("2.12.1", "2.13.0", True, "2.12.1 2.13.0", ""),
    ],
)
def test_a_second_torch_waits_for_all(write_case, tmp_path, affected, clear, named, run, left_out):
    own = reading.read_case(write_case(tmp_path, "1", "1 / 0", package="torch"))
    bundled = replace(own, is_bundled=True)
    recorded = [
        replace(SEEN, package="torch", version=version, verdict=verdict)
        for verdict, versions in (("affected", affected), ("not-affected", clear))
        for version in versions.split()
    ]

    def versions(case, every):
        plan = plan_runs([case], recorded, RankOptions(), named=named, every=every)
        assert not plan.unrecorded
        return [[result.version for _, result in runs] for runs in (plan.runs, plan.left_out)]

    assert versions(bundled, every=False) == [run.split(), left_out.split()]
    assert versions(bundled, every=True) == [run.split() + left_out.split(), []]
    assert versions(own, every=False) == [[affected.split()[-1], *clear.split()[:1]], []]


@pytest.mark.parametrize(
    ("named", "run", "left_out"), [(False, "0.10", "0.8 0.9"), (True, "0.8 0.9 0.10", "")]
)
def test_the_cases_of_jax_keep_to_its_newest_release(write_case, tmp_path, named, run, left_out):
    fixed, still_open = (
        replace(reading.read_case(write_case(tmp_path, name, "1 / 0", package="jax")), is_bundled=True)
        for name in "12"
    )
    recorded = [
        replace(
            SEEN, case=case.id, package="jax", version=version, verdict="affected" if has else "not-affected"
        )
        for version in ("0.8", "0.9", "0.10")
        for case, has in ((fixed, version == "0.8"), (still_open, True))
    ]
    plan = plan_runs([fixed, still_open], recorded, RankOptions(), named=named, every=False)
    versions = [[result.version for _, result in runs] for runs in (plan.runs, plan.left_out)]
    assert versions == [run.split(), left_out.split()]


def test_repro_starts_its_first_cases_first_and_says_what_all_would_add(quick, monkeypatch):
    source = quick.case.read_text()
    for case_id in ("toy-2", "toy-3"):
        quick.case.with_name(f"{case_id.replace('-', '_')}.py").write_text(source.replace("toy-1", case_id))
    for module in ("reading", "catalog"):
        monkeypatch.setattr(f"distrepro.cases.{module}.BUNDLED", quick.case.parent.resolve())
    monkeypatch.setattr("distrepro.cli.repro.FIRST", ("toy-3",))
    quick.index.publish_toys("bad")
    quick.index.publish_torch("2.6.0")
    elsewhere = replace(SEEN, case="toy-2", environment={"torch": "2.6.0"})
    storage.save(quick.recorded / "toy.json", [SEEN, elsewhere, replace(SEEN, case="toy-3")])
    monkeypatch.setattr("distrepro.matrix.scheduler._BUILDERS", 0)  # one thread, so none overtakes

    usual = quick.distrepro("repro", "--jobs", "1", "--recorded", quick.recorded)
    assert (usual.status, [case for case, _ in quick.runs]) == (0, ["toy-3", "toy-1"])
    assert "--all would add 1 run of 1 case, and install torch 2.6.0." in usual.output

    every = quick.distrepro("repro", "--all", "--recorded", quick.recorded)
    assert (every.status, "would add" in every.output) == (0, False)
    assert {each["case"]: each["environment"]["torch"] for each in every.results}["toy-2"] == "2.6.0"


def test_the_first_cases_exist():
    assert set(FIRST) <= load_catalog().cases.keys()
