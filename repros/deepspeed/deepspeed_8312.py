"""`deepspeed.comm.barrier` takes `device_ids` and does not hand them to its backend. NCCL is left to guess
which GPU the barrier runs on. Gloo has no use for the argument, so the case watches the call that
reaches `torch.distributed.barrier`, and lets it through.
"""

from typing import Any
from unittest import mock

import deepspeed
import torch

from distrepro.cases import Case

CASE = Case(
    id="deepspeed-8312",
    package="deepspeed",
    title="deepspeed.comm.barrier drops device_ids",
    link="https://github.com/deepspeedai/DeepSpeed/pull/8312",
    kind="silent",
    when="deepspeed.comm.barrier is called with device_ids.",
    harm="NCCL guesses the barrier's GPU, and a wrong guess takes memory on another rank's GPU or hangs.",
    symptom=r"AssertionError: torch's barrier got device_ids=None, expected \[\d+\]",
    settings={},
    features=["collectives", "zero0", "zero1", "zero2", "zero3", "pipeline", "unusual-calls"],
    signs=["device_ids"],
    at_fault="deepspeed.comm.comm:barrier",
)


def check_barrier(device_ids: list[int] | None) -> None:
    real_barrier = torch.distributed.barrier
    received = []

    def spy(group: Any = None, async_op: bool = False, device_ids: Any = None, **options: Any) -> Any:
        received.append(device_ids)
        # Even on gloo, torch would take the ids for the machine's accelerator, which may not have them.
        usable = device_ids if torch.distributed.get_backend(group) == "nccl" else None
        return real_barrier(group=group, async_op=async_op, device_ids=usable, **options)

    with mock.patch.object(torch.distributed, "barrier", spy):
        deepspeed.comm.barrier(device_ids=device_ids)
    assert len(received) == 1, f"torch's barrier was called {len(received)} times, expected once"
    assert received[0] == device_ids, f"torch's barrier got device_ids={received[0]}, expected {device_ids}"


def control() -> None:
    check_barrier(None)


def trigger(rank: int, rank_device: torch.device) -> None:
    check_barrier([rank if rank_device.index is None else rank_device.index])
