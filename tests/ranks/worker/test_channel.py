import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from distrepro.ranks.supervisor.transcript import Transcript
from distrepro.ranks.worker import channel
from distrepro.ranks.worker.channel import Channel, Message, UnknownMessage
from distrepro.ranks.worker.messages import Ask, Done, Fork, Hello, Leave, Nest, Note, Started, TearingDown
from distrepro.world_config import RankConfig


class Carrying(Note):
    value: object


@pytest.fixture(scope="module")
def link():
    """A raw socket, a channel that writes to it too, and the channel that reads from them."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, Channel(ours.dup()), Channel(theirs)


NAMES = st.text(max_size=3) | st.sampled_from(["kind", "fds", "#kind"])
VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_a_users_data_arrives_as_data(link, value):
    _, sender, receiver = link
    sender.send(Ask(question=Carrying([value])))
    assert receiver.receive(Ask).question == Carrying([value])


@pytest.mark.parametrize("is_bsd", [False, True])
def test_descriptors_go_with_their_own_messages(link, monkeypatch, is_bsd):
    monkeypatch.setattr(channel, "_HAS_BSD_SOCKETS", is_bsd)
    _, sender, receiver = link
    config = RankConfig(2, rank=1, local_rank=1, host="127.0.0.1", port=1, variables={"RANK": "1"})
    pipes = [os.pipe(), os.pipe()]
    with ThreadPoolExecutor(1) as thread:
        for _, end in pipes:
            thread.submit(sender.send, Fork([end], config))
        forks = [receiver.receive(Fork) for _ in pipes]
    for fork, text in zip(forks, (b"a", b"b"), strict=True):
        os.write(fork.fds[0], text)
    assert [os.read(end, 1) for end, _ in pipes] == [b"a", b"b"]
    assert forks[0].config == config


@pytest.fixture
def bsd_link(monkeypatch):
    """Its sender ignores MSG_DONTWAIT, as macOS does. A send that waits for room fails after ten seconds."""

    class Deaf(socket.socket):
        def send(self, data, flags=0):
            self.sendall(data)
            return len(data)

    monkeypatch.setattr(channel, "_HAS_BSD_SOCKETS", True)
    sender, receiver = map(Channel, socket.socketpair())
    sender._socket = Deaf(fileno=sender._socket.detach())
    sender._socket.settimeout(10)
    yield sender, receiver
    sender.close()
    receiver.close()


def test_on_macos_posting_does_not_wait_for_the_reader(bsd_link):
    sender, receiver = bsd_link
    sender.post(message := Carrying("x" * 2**21))
    while sender.unsent:
        receiver.read()
        sender.flush()
    assert receiver.receive(Carrying) == message


@pytest.mark.parametrize("ending", ["received", "the receiver has gone"])
def test_on_macos_a_descriptor_stays_open_until_it_is_received(bsd_link, ending):
    sender, receiver = bsd_link
    with ThreadPoolExecutor(1) as thread, open(os.devnull) as file:
        sending = thread.submit(sender.send, Nest([file.fileno()], [], {}))
        with pytest.raises(TimeoutError):
            sending.result(0.2)
        if ending == "received":
            os.close(*receiver.receive(Nest).fds)
        else:
            receiver.close()
        sending.result(100)


def test_a_line_that_a_killed_writer_left_does_not_hide_the_next(link):
    raw, sender, receiver = link
    raw.sendall(b'\n{"#kind": "cut sh')
    sender.send(Hello(1))
    assert receiver.receive(Hello) == Hello(1)


@pytest.mark.parametrize(
    "line", ["5", "{}", '{"#kind": "other"}', '{"#kind": "HELLO"}', '{"#kind": "HELLO", "pid": 1, "more": 2}']
)
def test_an_unknown_kind_or_field_is_an_error(link, line):
    raw, _, receiver = link
    raw.sendall(line.replace("HELLO", repr(Hello)).encode() + b"\n")
    with pytest.raises(UnknownMessage, match="not a message that this process knows"):
        receiver.receive(Message)


def test_a_message_out_of_turn_is_an_error(link):
    _, sender, receiver = link
    sender.send(Started())
    with pytest.raises(UnknownMessage, match="Started came in place of Done"):
        receiver.receive(Done)


def test_a_message_goes_to_its_base_classes_handler_and_one_without_is_an_error():
    transcript = Transcript(1)
    transcript.add(0, Carrying(1))
    assert transcript.ranks[0].notes == [Carrying(1)]
    with pytest.raises(UnknownMessage, match="Transcript has no handler for Leave"):
        transcript.add(0, Leave())


def test_messages_are_equal_by_kind_and_fields():
    messages = [Started(), TearingDown(), Hello(1), Hello(2), Carrying(1)]
    assert [each == Hello(1) for each in messages] == [False, False, True, False, False]
    assert len({*messages, Started(), Hello(2)}) == len(messages)
