"""Finds ranks whose collectives can never end. No process is touched here.

The calls alone give suspects, since a rank may have started a call and gone on with other work. The ranks'
stacks then show which of them really wait.
"""

import linecache
import re
from collections.abc import Mapping, Sequence

from distrepro.ranks.supervisor.mismatches import Pending
from distrepro.ranks.supervisor.stacks import Frame, frames_of_other_threads
from distrepro.ranks.supervisor.transcript import RankTranscript, Transcript

_DEFAULT_GROUP_TIMEOUT = 600.0  # NCCL's. gloo's is longer, and no test means to wait for either.
_BLOCKING_FUNCTIONS = "/torch/distributed/distributed_c10d.py"
_MEETING_PLACES = ("monitored_barrier", "_new_process_group_helper")  # functions of that file
# For DDP's collectives: those of its backward pass, its forward pass and its constructor.
_WAITS_IN_CPP = (
    "/torch/autograd/graph.py",
    "/torch/nn/parallel/distributed.py",
    "/torch/distributed/utils.py",
)
_DISPATCHER = re.compile(r"/torch/(_ops\.py|_library/)")
_ENDLESS_WAIT = re.compile(r"\bwait\(\)|\bwait_tensor\(")
_CALLS_NO_COLLECTIVE = re.compile(r"/lib/python[\d.]+t?/(?!(site|dist)-packages/)|/tqdm/|/torch/utils/data/")


def suspects(transcript: Transcript) -> dict[int, set[int]]:
    """Ranks that would be stuck if each waited for the wrong one of its calls, and the peers concerned."""
    finished = {rank.number for rank in transcript.ranks if rank.done}
    waits = {rank.number: [_awaited(transcript, rank)] for rank in transcript.ranks if not rank.settled}
    return _stuck(waits, finished)


def deadlocked(transcript: Transcript, time_limit: float, must_pair: bool) -> dict[int, set[int]]:
    """By rank, the peers that it waits for in vain. It needs the stacks of the suspects and their peers.

    `must_pair`: a collective that some rank never calls fails the task, whatever its caller does next.
    """
    finished: set[int] = set()
    waits: dict[int, list[frozenset[int]]] = {}
    idle = [rank for rank in transcript.ranks if _has_no_busy_thread(rank)]
    for rank in idle:
        if rank.done:
            finished.add(rank.number)
        elif not rank.settled:
            calls = _waited_for(rank, transcript.calls.pending(rank.number))
            if all(each.call.timeout >= min(time_limit, _DEFAULT_GROUP_TIMEOUT) for each in calls):
                waits[rank.number] = [each.awaited for each in calls]
    for rank in transcript.ranks:
        if must_pair and not rank.settled:
            collectives = _collectives(transcript.calls.pending(rank.number))
            if abandoned := [each.awaited for each in collectives if each.awaited & finished]:
                waits[rank.number] = abandoned
    return _stuck(waits, finished)


def _awaited(transcript: Transcript, rank: RankTranscript) -> frozenset[int]:
    return frozenset(peer for each in transcript.calls.pending(rank.number) for peer in each.awaited)


def _stuck(waits: Mapping[int, Sequence[frozenset[int]]], finished: set[int]) -> dict[int, set[int]]:
    """A rank is stuck if each call that it may be waiting for needs a peer that has finished, or is stuck."""
    stuck = {rank for rank, calls in waits.items() if calls}
    while free := {rank for rank in stuck if not all(peers & (stuck | finished) for peers in waits[rank])}:
        stuck -= free
    return {rank: set().union(*waits[rank]) & (stuck | finished) for rank in sorted(stuck)}


def _waited_for(rank: RankTranscript, pending: list[Pending]) -> list[Pending]:
    """Its main thread waits for one of these calls. There are none if it may be doing something else."""
    frames = [frame for frame in rank.frames() if not _DISPATCHER.search(frame.file)]
    if not frames:
        return []
    frame = frames[-1]
    is_blocked = frame.function in _MEETING_PLACES or _is_endless_wait(frame)
    if is_blocked and frame.file.endswith(_BLOCKING_FUNCTIONS):
        return [each for each in pending if each.call is rank.last_call]
    if frame.file.endswith(_WAITS_IN_CPP):
        # With only transfers open it may be computing, as a pipeline's stage does.
        return _collectives(pending)
    return [each for each in pending if not each.call.is_meeting] if _is_endless_wait(frame) else []


def _collectives(pending: list[Pending]) -> list[Pending]:
    return [each for each in pending if not (each.call.is_transfer or each.call.is_meeting)]


def _is_endless_wait(frame: Frame) -> bool:
    return bool(_ENDLESS_WAIT.search(linecache.getline(frame.file, frame.line)))


def _has_no_busy_thread(rank: RankTranscript) -> bool:
    """Another thread might yet make the call that is missing. Without a stack, that is not known."""
    dump = rank.streams["stack"].text()
    return bool(dump) and all(
        _CALLS_NO_COLLECTIVE.search(frame.file) for frame in frames_of_other_threads(dump)
    )
