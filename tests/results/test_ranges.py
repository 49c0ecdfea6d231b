import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from packaging.version import Version

from distrepro.results import ranges
from distrepro.results.model import Obstacle

PUBLISHED = [Version(f"1.{minor}") for minor in range(20)]


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("", "not run"),
        ("AAAAAAAAAAANN", "affected 1.0 to 1.10, fixed in 1.11"),
        ("INAA", "inconclusive 1.0, not affected 1.1, affected 1.2 to 1.3, later releases not run"),
        ("ANAN", "affected 1.0, fixed in 1.1, affected again 1.2, fixed in 1.3"),
        ("AIN", "affected 1.0, inconclusive 1.1, fixed by 1.2"),
        ("A..N", "affected 1.0, not run 1.1 to 1.2, fixed by 1.3"),
        ("A.A", "affected 1.0, not run 1.1, affected 1.2, later releases not run"),
        ("AB", "affected 1.0, absent 1.1"),
        ("AaANnN", "affected 1.0 to 1.2 (1 inferred, not run), fixed in 1.3 (1 later inferred, not run)"),
    ],
)
def test_a_history_claims_no_more_than_was_run(history, letters, expected):
    assert ranges.describe(history(letters), PUBLISHED) == expected


@pytest.mark.parametrize(
    ("letters", "later", "is_open"),
    [
        ("NAA", [], True),
        ("ANA", [], True),
        ("NAA", ["1.2+cpu", "1.3rc1", "1.3+4f2a"], True),
        ("NAA", ["1.3"], False),
        ("AAN", [], False),
        ("AAB", [], False),
        ("AAI", [], False),
        ("AAa", [], False),
        ("", [], False),
    ],
)
def test_a_bug_is_open_only_if_a_run_showed_it_on_the_newest_release(history, letters, later, is_open):
    given, published = history(letters, fix="holds"), [*PUBLISHED[:3], *map(Version, later)]
    assert ranges.is_open(given, published) is is_open
    assert ranges.describe(given, iter(published)).endswith(", open as of 1.2") is is_open


def test_a_commit_is_not_the_release_that_it_calls_itself(result):
    given = [result("1.0"), result("1.1", "not-affected", commit="abcdef0123456")]
    assert ranges.describe(given) == "affected 1.0, open as of 1.0; not affected at commit abcdef0123"


@pytest.mark.parametrize(
    ("other", "verdict"),
    [
        ({"verdict": "affected", "world_size": 3}, "affected"),
        ({"verdict": "inconclusive", "world_size": 3}, "inconclusive"),
        ({"verdict": "inconclusive", "world_size": 3, "obstacle": Obstacle.WORLD_SIZE}, "not-affected"),
        ({"verdict": "affected", "inferred": True}, "not-affected"),
    ],
)
def test_which_of_a_releases_results_decides(result, other, verdict):
    [release] = ranges.releases([result("1.0.0", "not-affected"), result("1.0", **other)])
    assert release.verdict == verdict


@pytest.mark.parametrize(
    ("fixes", "expected"),
    [(["holds", "holds"], "holds"), (["holds", "none"], "none"), (["holds", "broken"], "broken")],
)
def test_a_fix_holds_only_if_it_held_in_every_affected_run(result, fixes, expected):
    assert ranges.Runs(tuple(result(fix=fix) for fix in fixes)).fix == expected


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.text("ANBIan.", max_size=14), st.randoms(use_true_random=False))
def test_ranges_hold_every_result_once_in_order_whatever_order_it_came_in(history, letters, random):
    ordered = history(letters)
    shuffled = random.sample(ordered, len(ordered))
    assert [each for release in ranges.releases(shuffled, PUBLISHED) for each in release.results] == ordered
    assert ranges.describe(shuffled, PUBLISHED) == ranges.describe(ordered, PUBLISHED)


def test_a_build_for_some_hardware_is_its_release_and_a_fork_is_not(result):
    given = [result("1.0+cpu"), result("1.0", "not-affected"), result("1.1+cu128", "not-affected")]
    published = map(Version, ["1.0", "1.0+cpu", "1.1"])
    assert ranges.describe(given, published) == "affected 1.0, fixed in 1.1"
    assert len(ranges.releases([result("1.0"), result("1.0+4f2a")])) == 2
