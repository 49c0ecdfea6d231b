"""The race check on real ranks: the races that it names, and the sound code that it leaves alone."""

import re
from importlib.metadata import version

import pytest
from packaging.version import Version

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("races")]


@pytest.fixture(scope="module")
def project(new_project):
    project = new_project()
    project.copy_sample("races")
    project.copy_sample("race_kinds")
    return project


@pytest.fixture(scope="module")
def run(project):
    return project.run("--ranks-check-races")


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        (
            "result_used_long_after_it_came",
            "wrote float32[4] with div_ at HERE before waiting for all_reduce at HERE",
        ),
        ("send_buffer", "wrote float32[4] with zero_ at HERE before waiting for send at HERE"),
        ("tolist", "read float32[4] with tolist at HERE before waiting for all_reduce at HERE"),
        ("in_inference_mode", "read float32[2, 2] with sum at HERE before waiting for all_reduce at HERE"),
        ("in_backward", "read float32[4] with mul at HERE before waiting for all_reduce at HERE"),
        ("batch", "read float32[2] with sum at HERE before waiting for recv at HERE"),
        ("never_waited", "never waited for all_reduce at HERE"),
        ("never_received", "called send(float32[2], dst=1) at HERE, which rank 1 never received"),
    ],
)
def test_a_race_names_the_use_and_the_call(run, name, headline):
    test = run.tests[f"test_racy_{name}"]
    assert test.outcome == "failed"
    assert re.sub(r"test_races.py:\d+", "HERE", test.text.splitlines()[0]) == f"race: rank 0 {headline}"
    assert "NCCL" not in test.text


def test_it_says_where_only_nccl_would_make_it_safe(run):
    assert "Only NCCL's order within a group makes this safe" in run.tests["test_racy_but_for_nccl"].text


@pytest.mark.parametrize("kind", ["use", "wait", "call"])
def test_each_kind_is_told_from_its_sound_twin(run, kind):
    """The sample's ids open with what the report must say, or with "sound"."""
    tests = {name: test for name, test in run.tests.items() if name.startswith(f"test_kind_of_{kind}[")}
    assert len(tests) >= 10
    wrong = {}
    for name, test in tests.items():
        expected = name.partition("[")[2].partition(": ")[0]
        if expected == "sound":
            is_right = test.outcome == "passed"
        else:
            is_right = test.outcome == "failed" and re.match(rf"race: rank \d {expected}", test.text)
        if not is_right:
            wrong[name] = test.text[:300]
    assert wrong == {}


def test_no_false_alarm(run):
    sound = {name: outcome for name, outcome in run.outcomes().items() if not re.search("racy|kind_of", name)}
    assert sound.pop("test_an_exception_cuts_the_wait_off") == "xfailed"
    for name, since in (("test_fsdp2", "2.8"), ("test_pipeline[Schedule1F1B]", "2.7")):
        assert sound.pop(name) == ("passed" if Version(version("torch")) >= Version(since) else "skipped")
    assert list(sound.values()) == ["passed"] * 17


def test_it_is_off_unless_the_flag_or_the_marker_asks(project):
    project.write(
        "test_marker.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks
        def test_off():
            dist.all_reduce(torch.ones(2), async_op=True)
            dist.all_reduce(torch.ones(2))

        @pytest.mark.ranks(check_races=True, shared=True)
        @pytest.mark.parametrize("waits", [True, False, 1])
        def test_on(waits):
            work = dist.all_reduce(torch.ones(2), async_op=True)
            waits and work.wait()
        """,
    )
    assert list(project.run("test_marker.py").outcomes().values()) == ["passed", "passed", "failed", "passed"]
