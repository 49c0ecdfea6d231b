"""Makes reads of uninitialised memory show."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def nan_filled_memory() -> Iterator[None]:
    """Make `torch.empty` and its kin return NaN, so that reading uninitialised memory shows every time."""
    import torch
    import torch.utils.deterministic as settings

    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not deterministic)
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = filled
        torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
