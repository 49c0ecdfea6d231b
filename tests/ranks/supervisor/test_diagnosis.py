"""The decision itself, on plain events and without processes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrepro.ranks.supervisor.diagnosis import diagnose
from distrepro.ranks.supervisor.output import KeptOutput
from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.supervisor.wording import name_ranks
from distrepro.ranks.worker.messages import Called, Done, Exited, Failed, Started, Unchecked

STARTED, DONE = Started(), Done("passed")
RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4"


def failed(summary, line="here"):
    return Failed("call", summary, line=line)


def call(text, members=(0, 1)):
    return Called(text, "", group="0", members=members, must_match=text)


def headlines(events, size=2, **options):
    transcript = Transcript(size)
    for rank, message in [*((rank, STARTED) for rank in range(size)), *events]:
        transcript.add(rank, message)
    return [cause.headline for cause in diagnose(transcript, **options)]


@given(st.permutations([(0, failed(RESET)), (1, Exited(-9)), (2, failed(RESET))]))
def test_a_lost_connection_is_never_the_cause_when_there_is_another(events):
    assert headlines(events, 3) == ["rank 1 died: SIGKILL (Killed)"]


def test_a_lost_connection_alone_still_fails():
    assert headlines([(0, failed(RESET)), (1, DONE)])[0].startswith("rank 0 failed: RuntimeError")


def test_the_first_failure_is_the_cause():
    events = [(1, failed("first", "a")), (0, failed("second", "b"))]
    assert headlines(events) == ["rank 1 failed: first", "rank 0 failed: second"]


def test_of_ranks_that_fail_on_one_line_the_lowest_speaks():
    assert headlines([(1, failed("x")), (0, failed("y"))])[0] == "rank 0 failed: y"


def test_a_barrier_in_teardown_after_a_failure_is_no_mismatch():
    events = [(0, call("all_reduce")), (1, failed("x")), (1, call("barrier"))]
    assert headlines(events) == ["rank 1 failed: x"]


def test_a_mismatch_comes_before_the_wrong_value_that_it_causes():
    events = [(0, call("a")), (0, failed("garbage")), (1, call("b"))]
    assert headlines(events)[0] == "mismatch: rank 0 called a; rank 1 called b"
    assert headlines(events, on_mismatch="explain") == ["rank 0 failed: garbage"]


@given(st.permutations([(0, call("a", (0, 1))), (1, Unchecked("why", "partial")), (2, call("b", (1, 2)))]))
def test_a_call_whose_partner_cannot_be_heard_is_no_mismatch(events):
    assert headlines([*events, *((rank, DONE) for rank in range(3))], 3) == []


def test_it_says_so_when_a_rank_is_too_far_ahead(monkeypatch):
    monkeypatch.setattr("distrepro.ranks.supervisor.mismatches.MAX_UNPAIRED_CALLS", 2)
    transcript = Transcript(2)
    for _ in range(5):
        transcript.add(0, call("a"))
    assert list(transcript.calls.gaps) == ["a group is no longer compared, since a rank got 2 calls ahead"]


ENDINGS = [
    [DONE],
    [],
    [failed("x"), DONE],
    [Exited(0)],
    [DONE, Exited(-11)],
    [Done("failed")],
]


@given(st.lists(st.sampled_from(ENDINGS), min_size=1, max_size=4))
def test_it_passes_only_when_every_rank_has_said_so(endings):
    events = [(rank, message) for rank, ending in enumerate(endings) for message in ending]
    assert (not headlines(events, len(endings))) == all(ending == [DONE] for ending in endings)


@given(st.lists(st.sampled_from("abc"), max_size=6), st.randoms(use_true_random=False))
def test_equal_calls_match_in_whatever_order_they_are_heard(names, random):
    queues = [[*(call(name, (0, 1, 2)) for name in names), DONE] for _ in range(3)]
    order = [rank for rank in range(3) for _ in queues[rank]]
    random.shuffle(order)
    assert headlines([(rank, queues[rank].pop(0)) for rank in order], 3) == []


@pytest.mark.parametrize(
    ("ranks", "text"), [([1], "rank 1"), ([1, 0], "ranks 0, 1"), ([0, 1, 2, 5], "ranks 0-2, 5")]
)
def test_naming_ranks(ranks, text):
    assert name_ranks(ranks) == text


@given(st.lists(st.integers(0, 100_000), max_size=5))
def test_kept_output_is_whole_or_says_that_it_is_not(sizes):
    kept, pieces = KeptOutput(), [bytes([65 + index]) * size for index, size in enumerate(sizes)]
    for piece in pieces:
        kept.add(piece)
    whole = b"".join(pieces).decode()
    assert (kept.text() == whole) == (len(whole) <= 256 * 1024) == ("left out" not in kept.text())
    assert kept.text().endswith(whole[-1000:])
