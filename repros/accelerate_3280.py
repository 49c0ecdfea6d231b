"""With `in_order=True`, accelerate's logger lets the ranks write in turn, with a barrier after each. The main
rank never enters that loop: under the default `main_process_only` it logs at once and goes on. The others
wait at a barrier that it does not reach.
"""

from typing import Any

import torch

from distrepro.cases import Case, NotOffered
from distrepro_repros._accelerate import start_accelerator

CASE = Case(
    id="accelerate-3280",
    package="accelerate",
    title="Logging with in_order=True hangs",
    link="https://github.com/huggingface/accelerate/pull/3280",
    kind="hang",
    when="A logger from get_logger is called with in_order=True and the default main_process_only.",
    harm="All ranks but the main one wait at a barrier, and the job stops at its next collective.",
    symptom=r'(?s)^(?=.*\bbarrier\()(?=.*accelerate.logging\.py", line \d+, in log\b)',
    component=["accelerate.logging:get_logger"],
    timeout=3,
)


def check_ranks_meet(world_size: int, device: torch.device) -> None:
    count = torch.ones(1, device=device)
    torch.distributed.all_reduce(count)
    assert count.item() == world_size, f"the ranks' ones add up to {count.item()}, expected {world_size}"


def control(world_size: int, rank_device: torch.device, component: Any) -> None:
    start_accelerator(rank_device)
    try:
        # On every rank, so that all of them learn of a missing option.
        component("case").critical("logged", main_process_only=False, in_order=False)
    except TypeError as error:
        if "in_order" not in str(error):
            raise
        raise NotOffered("this release's logger has no in_order") from error
    check_ranks_meet(world_size, rank_device)


def trigger(world_size: int, rank_device: torch.device, component: Any) -> None:
    start_accelerator(rank_device)
    component("case").critical("logged", in_order=True)
    check_ranks_meet(world_size, rank_device)
