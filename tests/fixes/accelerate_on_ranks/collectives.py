"""accelerate-3280 and accelerate-4245."""

import logging
from pathlib import Path

import accelerate
import torch
from common import error_of, start
from resuming import shared_folder

import distrepro_fixes


def check_ranks_log_in_turn_under_the_callers_name():
    rank, world_size = start().process_index, start().num_processes
    with distrepro_fixes.apply("accelerate-3280"), shared_folder() as folder:
        handler = logging.FileHandler(Path(folder, "log"))
        handler.setFormatter(logging.Formatter(f"{rank} %(filename)s %(levelname)s"))
        logger = accelerate.logging.get_logger("turns")
        logger.logger.addHandler(handler)
        logger.debug("below the level", in_order=True)
        logger.warning("by default", in_order=True)
        logger.critical("from the main rank")
        torch.distributed.barrier()
        lines = Path(folder, "log").read_text().splitlines()
    turns = [f"{turn} collectives.py WARNING" for turn in range(world_size)]
    assert lines == [*turns, "0 collectives.py CRITICAL"], lines


def check_any_tensor_is_copied_from_any_rank():
    accelerator = start()
    sources = [torch.tensor(2.5), torch.arange(3), torch.ones(2, 0, 3), torch.ones(2, 1, 3).bfloat16()]
    with distrepro_fixes.apply("accelerate-4245"):
        for index, source in enumerate(sources):
            holds_it = accelerator.process_index == index % accelerator.num_processes
            copy = accelerate.utils.copy_tensor_to_devices(source if holds_it else None)
            assert copy.dtype == source.dtype, f"{copy} is not {source}"
            assert torch.equal(copy, source), f"{copy} is not {source}"


def check_a_copy_of_nothing_is_refused():
    start()
    with distrepro_fixes.apply("accelerate-4245"):
        assert "None on every rank" in error_of(ValueError, accelerate.utils.copy_tensor_to_devices)
