"""The state of the global random generators: torch's, Python's and numpy's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def random_state() -> bytes:
    import numpy
    import torch

    on_gpu = torch.cuda.get_rng_state().numpy() if torch.cuda.is_initialized() else None
    return pickle.dumps((torch.get_rng_state().numpy(), on_gpu, random.getstate(), numpy.random.get_state()))


def set_random_state(state: bytes) -> None:
    import numpy
    import torch

    parts: tuple[Any, ...] = pickle.loads(state)
    on_cpu, on_gpu, of_python, of_numpy = parts
    torch.set_rng_state(torch.from_numpy(on_cpu))
    if on_gpu is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.from_numpy(on_gpu))
    random.setstate(of_python)
    numpy.random.set_state(of_numpy)


@contextmanager
def kept_random_state() -> Iterator[None]:
    """So that the training under test draws what it would draw without the check."""
    state = random_state()
    try:
        yield
    finally:
        set_random_state(state)
