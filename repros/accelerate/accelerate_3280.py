"""With `in_order=True`, accelerate's logger lets the ranks write in turn, with a barrier after each. The main
rank never enters that loop: under the default `main_process_only` it logs at once and goes on. The others
wait at a barrier that it does not reach.
"""

import logging
from pathlib import Path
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
    settings={},
    features=["accelerate", "trainer", "collectives"],
    signs=["in_order"],
    at_fault="accelerate.logging:MultiProcessAdapter.log",
)


def check_logged(get_logger: Any, folder: Path, world_size: int, **options: bool) -> None:
    # The ranks meet in a group of their own: under NCCL a stray barrier would answer an all-reduce.
    waiting_room = torch.distributed.new_group(backend="gloo")
    handler = logging.FileHandler(folder / "turns.log")
    handler.setFormatter(logging.Formatter(f"{torch.distributed.get_rank()} %(message)s"))
    logger = get_logger("case")
    logger.logger.addHandler(handler)
    try:
        logger.critical("logged", **options)
    finally:
        logger.logger.removeHandler(handler)
        handler.close()
    torch.distributed.all_reduce(torch.ones(1), group=waiting_room)
    written = [int(line.split()[0]) for line in (folder / "turns.log").read_text().splitlines()]
    found = written if options["in_order"] else sorted(written)
    assert found == list(range(world_size)), f"the ranks {written} logged, expected each in its turn"


def control(world_size: int, rank_device: torch.device, component: Any, shared_tmp_path: Path) -> None:
    start_accelerator(rank_device)
    try:
        # On every rank, so that all of them learn of a missing option.
        check_logged(component, shared_tmp_path, world_size, main_process_only=False, in_order=False)
    except TypeError as error:
        if "unexpected keyword argument 'in_order'" not in str(error):
            raise
        raise NotOffered("this release's logger has no in_order") from error


def trigger(world_size: int, rank_device: torch.device, component: Any, shared_tmp_path: Path) -> None:
    start_accelerator(rank_device)
    check_logged(component, shared_tmp_path, world_size, in_order=True)
