"""Each job of `scripts/plain_jobs.py` has one mistake, or only looks as if it had."""

import contextlib

import pytest

from distrepro.vetting.findings import KINDS

from .jobs import assert_as_expected, expectations, verdicts

SCRIPT = "plain_jobs.py"
JOBS = expectations(SCRIPT)
# Where the number of ranks enters a judge's arithmetic, or the way that ranks start.
ON_THREE = [
    *("Fsdp2Divided", "TensorParallel", "ShardedTwice", "Padded", "Summed", "Undivided", "MaskedAndCounted"),
    *("ScheduledForOneRank", "Evaluating", "PaddingCounted", "BarrierOnRankZero", "Spawning"),
    *("SplitWithRepeatsWithoutSeed", "SplitWithRepeatsAndSharded"),
]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def on_two(namespaces, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("jobs")):
        return verdicts(SCRIPT, JOBS, 2)


@pytest.fixture(scope="module")
def on_three(namespaces, tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("jobs")):
        return verdicts(SCRIPT, ON_THREE, 3)


@pytest.mark.xdist_group("vet on two ranks")
@pytest.mark.parametrize("job", JOBS)
def test_on_two_ranks(on_two, job):
    assert_as_expected(SCRIPT, job, on_two[job])


@pytest.mark.xdist_group("vet on three ranks")
@pytest.mark.parametrize("job", ON_THREE)
def test_on_three_ranks(on_three, job):
    assert_as_expected(SCRIPT, job, on_three[job])


@pytest.mark.xdist_group("vet on two ranks")
@pytest.mark.parametrize(
    ("job", "kind", "outcome"),
    [
        ("ByHand", "not-wrapped", "passed"),
        ("ByHand", "resume-state", "not checked"),
        ("Resuming", "resume-state", "passed"),
        ("Scheduled", "lr-schedule", "passed"),
        ("Scaled", "clip-before-sync", "passed"),
        ("Evaluating", "eval-padding", "passed"),
        ("LongEvaluation", "eval-padding", "passed"),
        ("SampleOnRankZeroAlone", "eval-one-shard", "passed"),
        ("ShardOnRankZeroThatNeedsTwoRanks", "eval-one-shard", "not checked"),
        ("Split", "split-leak", "passed"),
        *(("Streaming", kind, "passed") for kind in ("sharded-twice", "shards-overlap", "uneven-batches")),
        ("UnevenWithJoin", "uneven-batches", "passed"),
        *(
            (job, "grad-scale", "passed")
            for job in ("Fsdp1", "Fsdp2", "Scaled", "HandWritten", "UnusedLayer")
        ),
        ("TensorParallel", "same-batches", "not checked"),
        *((job, "not-wrapped", "not checked") for job in ("Unsharded", "UnshardedWithManyLayers")),
        ("WithoutGradient", "ddp-bypassed", "not checked"),
        ("Masked", "mean-of-means", "failed"),
    ],
)
def test_a_pass_means_that_the_check_was_made(on_two, job, kind, outcome):
    assert [each.outcome for each in on_two[job].checks if each.kind == kind] == [outcome]


@pytest.mark.xdist_group("vet on two ranks")
@pytest.mark.parametrize(
    ("job", "reason"),
    [
        ("EachEvaluatesRandomSample", "a random sample"),
        ("OneShardThatNeedsTwoRanks", "on one rank it failed"),
    ],
)
def test_a_note_on_one_shard_says_why_it_is_no_mistake(on_two, job, reason):
    assert reason in on_two[job].findings[0].detail


def test_every_kind_has_a_job():
    assert {kind for kinds in JOBS.values() for kind, _ in kinds} == set(KINDS) - {"known-bug"}
