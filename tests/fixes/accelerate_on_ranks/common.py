"""These modules run on the ranks of a real release. Each `check_*` is called by test_accelerate.py."""

import torch
from torch.utils.data import IterableDataset

from distrepro_repros._accelerate import start_accelerator


def start(**loader_options):
    return start_accelerator(torch.device("cpu"), **loader_options)


def error_of(kind, function, *args):
    try:
        result = function(*args)
    except kind as error:
        return str(error)
    raise AssertionError(f"expected {kind.__name__}, got {result}")


class Unsized(IterableDataset):
    """Splits itself by loader worker."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return iter(range(worker.id, self.size, worker.num_workers) if worker else range(self.size))


class Stream(Unsized):
    def __len__(self):
        return self.size
