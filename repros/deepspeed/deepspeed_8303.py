"""`deepspeed.comm.isend` and `irecv` call the backend's blocking `send` and `recv`. They return no handle,
and return only when the other side has answered. Ranks that each post a receive before their send, as is
usual in a ring, wait for each other for ever.
"""

from typing import Any

import deepspeed
import torch

from distrepro.cases import Case

CASE = Case(
    id="deepspeed-8303",
    package="deepspeed",
    title="deepspeed.comm.isend and irecv block",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8303",
    kind="hang",
    when="Every rank calls deepspeed.comm.irecv before its isend.",
    harm="No rank reaches its send, and the job hangs.",
    symptom=r'(?s)hang: (?=.*comm\.py", line \d+, in irecv\b)(?=.*torch\.py", line \d+, in recv\b)',
    timeout=2,
    settings={},
    features=["collectives", "zero0", "zero1", "zero2", "zero3", "pipeline"],
    signs=["irecv", "isend"],
    at_fault="deepspeed.comm.comm:irecv",
)


def gloo_group() -> Any:
    """NCCL runs a rank's transfers in order, so there even a true irecv would hold up the send."""
    return None if torch.distributed.get_backend() == "gloo" else torch.distributed.new_group(backend="gloo")


def check_received(inbox: torch.Tensor, sender: int) -> None:
    assert inbox.item() == 10 + sender, f"received {inbox.item()}, expected {10 + sender}"


def control(rank: int, world_size: int) -> None:
    """The same ring with the blocking calls, which rank 0 starts off."""
    group, before, after = gloo_group(), (rank - 1) % world_size, (rank + 1) % world_size
    inbox, outbox = torch.tensor([0]), torch.tensor([10 + rank])
    if rank == 0:
        deepspeed.comm.send(outbox, dst=after, group=group)
    deepspeed.comm.recv(inbox, src=before, group=group)
    if rank != 0:
        deepspeed.comm.send(outbox, dst=after, group=group)
    check_received(inbox, before)


def trigger(rank: int, world_size: int) -> None:
    group, before, after = gloo_group(), (rank - 1) % world_size, (rank + 1) % world_size
    inbox, outbox = torch.tensor([0]), torch.tensor([10 + rank])
    receiving = deepspeed.comm.irecv(inbox, src=before, group=group)
    sending = deepspeed.comm.isend(outbox, dst=after, group=group)
    receiving.wait()
    sending.wait()
    check_received(inbox, before)
