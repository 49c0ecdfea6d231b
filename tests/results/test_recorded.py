"""The recorded results belong to today's cases, and have the boundaries that the upstream reports give."""

import pytest

from distrepro.cases.catalog import load_catalog
from distrepro.results.ranges import releases_of
from distrepro.results.recorded import load_recorded

RECORDED = load_recorded()
CASES = load_catalog().cases
# case: releases with the bug, and releases without it
KNOWN = {
    "accelerate-3280": ("1.12.0", "1.13.0"),
    "accelerate-3556": ("1.6.0", "1.7.0"),
    "accelerate-3952": ("1.12.0", "1.13.0"),
    "accelerate-3996": ("1.16.0", ""),
    "accelerate-4165": ("1.16.0", ""),
    "accelerate-4195": ("1.16.0", ""),
    "accelerate-4235": ("1.15.0", "1.16.0"),
    "accelerate-4245": ("1.15.0", "1.16.0"),
    "accelerate-4359": ("0.21.0 1.16.0", ""),
    "datasets-8568": ("5.0.1", "5.1.0"),
    "deepspeed-7786": ("0.18.4", "0.18.5"),
    "deepspeed-7837": ("0.18.5", "0.18.6"),
    "deepspeed-7981": ("0.18.5", "0.19.0"),
    "deepspeed-7985": ("0.18.9", "0.19.0"),
    "deepspeed-8158": ("0.19.3", "0.19.4"),
    "deepspeed-8279": ("0.19.5", "0.19.6"),
    "deepspeed-8298": ("0.14.4 0.18.9 0.19.5", "0.19.6"),
    "deepspeed-8303": ("0.19.5", "0.19.6"),
    "deepspeed-8312": ("0.14.4 0.19.6", "0.19.7"),
    "deepspeed-zero3-empty-parameter": ("0.20.3", ""),
    "jax-24576": ("0.4.34 0.4.38", "0.7.0"),
    "jax-34249": ("0.8.1", "0.7.0 0.9.2"),
    "maxtext-4122": ("0.1.0 0.2.0 0.2.1 0.2.2", "0.2.3 0.2.7"),
    "torchmetrics-3336": ("1.9.0", ""),
    "torchtitan-4288": ("0.1.0 0.2.0 0.2.1 0.2.2 0.3.0", ""),
}


@pytest.mark.parametrize("case", KNOWN)
def test_boundaries(case):
    verdicts = {
        str(release.version): release.verdict for release in releases_of(RECORDED, CASES[case].package, case)
    }
    for versions, verdict in zip(KNOWN[case], ("affected", "not-affected"), strict=True):
        assert [verdicts[version] for version in versions.split()] == [verdict] * len(versions.split())


@pytest.mark.parametrize("case", CASES)
def test_each_case_is_proven_from_both_sides_by_its_present_code(case):
    results = [result for result in RECORDED if result.case == case]
    assert {result.digest for result in results} == {CASES[case].digest}, "record it again"
    assert any(result.verdict == "affected" for result in results)
    assert any(result.verdict == "not-affected" or result.fix == "holds" for result in results)
    assert not any(result.fix == "broken" or result.inferred for result in results)
