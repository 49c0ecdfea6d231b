import math

import pytest

from distrepro.environments.sources.repository import split_ref
from distrepro.matrix import bisection

pytestmark = pytest.mark.slow


def bisect(sandbox, repository, start, end):
    return sandbox.distrepro("bisect", "toy", "--git", repository.folder, "--from", start, "--to", end)


def test_real_ranks_find_a_planted_regression_past_commits_that_do_not_import(sandbox):
    repository = sandbox.new_repository()
    commits = [
        repository.commit(state) for state in ["good"] * 7 + ["broken"] * 3 + ["good"] * 2 + ["bad"] * 5
    ]
    (repository.folder / "toy.py").write_text("unsaved work")
    before = repository.git("status", "--porcelain", "--branch"), repository.git("reflog", "--all")
    outcome = bisect(sandbox, repository, "main~16", "main")
    assert (outcome.status, outcome.document["first_changed"]) == (0, [commits[12]])
    assert "toy-1 goes from not-affected to affected" in outcome.output
    assert "inconclusive" in outcome.verdicts().values()
    assert len(outcome.results) <= math.log2(16) + 4
    assert (repository.git("status", "--porcelain", "--branch"), repository.git("reflog", "--all")) == before
    assert (repository.folder / "toy.py").read_text() == "unsaved work"


def test_a_fix_is_found_with_the_ends_in_either_order(quick):
    repository = quick.new_repository()
    commits = [repository.commit(state) for state in ["bad"] * 2]
    commits += [
        repository.commit(state, "\x1b[2Jfix [bold]") for state in ["good", "good", "broken", *["good"] * 4]
    ]
    outcome = bisect(quick, repository, commits[0], "HEAD")
    assert outcome.document["first_changed"] == [commits[2]]
    assert len(quick.runs) <= math.log2(8) + 4
    assert "\\x1b[2Jfix [bold]" in outcome.output
    backwards = bisect(quick, repository, "HEAD", commits[0])
    assert backwards.document["first_changed"] == [commits[2]]
    assert "from affected to not-affected" in backwards.output


@pytest.mark.parametrize(("patience", "status"), [(25, 0), (1, 2)])
def test_inconclusive_commits_that_hide_the_change_are_all_named(quick, monkeypatch, patience, status):
    monkeypatch.setattr(bisection, "MAX_UNDECIDED_IN_A_ROW", patience)
    repository = quick.new_repository()
    commits = [repository.commit(state) for state in ["good", "broken", "broken", "bad"]]
    outcome = bisect(quick, repository, commits[0], "main")
    assert (outcome.status, outcome.document["first_changed"]) == (status, commits[1:])


def test_a_long_stretch_that_does_not_import_is_stepped_over(quick):
    repository = quick.new_repository()
    commits = [
        repository.commit(state) for state in ["good"] * 4 + ["broken"] * 30 + ["good"] * 4 + ["bad"] * 2
    ]
    outcome = bisect(quick, repository, commits[0], "main")
    assert (outcome.status, outcome.document["first_changed"]) == (0, [commits[38]])
    assert len(outcome.results) <= 14


def test_a_branch_older_than_the_bug_is_not_taken_for_its_fix(quick):
    repository = quick.new_repository()
    repository.commit("good")
    repository.git("switch", "--create", "side")
    repository.commit("good")
    repository.git("switch", "main")
    start = repository.commit("bad")
    repository.merge("side")
    fix = repository.commit("good")
    assert bisect(quick, repository, start, "main").document["first_changed"] == [fix]


def test_a_change_is_followed_into_a_merged_branch_and_between_branches(quick):
    repository = quick.new_repository()
    repository.commit("good")
    repository.git("switch", "--create", "side")
    side = [repository.commit(state) for state in ("good", "bad", "bad")]
    repository.git("switch", "main")
    start = repository.commit("good")
    repository.merge("side")
    assert bisect(quick, repository, start, "main").document["first_changed"] == [side[1]]
    assert bisect(quick, repository, "side", start).document["first_changed"] == [side[1]]


def test_ends_that_cannot_be_bisected_are_refused(quick):
    repository = quick.new_repository()
    for state in ("broken", "good", "good"):
        repository.commit(state)
    for start, message in [
        ("main~1", "both ends have the same verdict (toy-1 is not-affected)"),
        ("main~2", "toy-1 is inconclusive at --from"),
        ("main", "the same commit"),
        ("main~9", "bad ref 'main~9'"),
        ("--output=written", "bad ref '--output=written'"),
        ("$(touch written)", "bad ref '$(touch written)'"),
    ]:
        outcome = bisect(quick, repository, start, "main")
        assert (outcome.status, message in outcome.output) == (2, True)
    assert not list(quick.folder.rglob("written"))


@pytest.mark.parametrize(
    ("location", "parts"),
    [
        ("https://example.invalid/toy", ("https://example.invalid/toy", "HEAD")),
        ("https://me@example.invalid/toy@fix/a", ("https://me@example.invalid/toy", "fix/a")),
        ("git@example.invalid:me/toy.git", ("git@example.invalid:me/toy.git", "HEAD")),
        ("git@example.invalid:me/toy.git@v1", ("git@example.invalid:me/toy.git", "v1")),
    ],
)
def test_a_login_is_not_taken_for_a_ref(location, parts):
    assert split_ref(location) == parts
