"""For each function named in mocked.txt, a sound test and failing ones, which end with it still mocked."""

import pkgutil
from pathlib import Path
from unittest import mock

import pytest

TARGETS = Path("mocked.txt").read_text().split()
WITH_TORCH = Path("with_torch").exists()
pytestmark = pytest.mark.ranks(2 if WITH_TORCH else 1, framework="torch" if WITH_TORCH else None, timeout=60)

if WITH_TORCH:
    import torch
    import torch.distributed as dist


def replace(monkeypatch, target):
    """Some calls are counted by the test, so ours must not reach the mock either."""
    owner, _, name = target.rpartition(".")
    owner, replacement = pkgutil.resolve_name(owner), mock.MagicMock()
    monkeypatch.setattr(owner, name, replacement)
    return replacement


@pytest.mark.parametrize("target", TARGETS)
def test_sound(monkeypatch, target):
    group, total = (dist.group.WORLD, torch.ones(1)) if WITH_TORCH else (None, None)
    replacement = replace(monkeypatch, target)
    if WITH_TORCH:
        group.allreduce([total]).wait()
        assert (total.item(), replacement.call_count) == (2, 0)


@pytest.mark.parametrize("target", TARGETS)
def test_failing(monkeypatch, target, rank):
    group, total = (
        (dist.group.WORLD, torch.ones(1).to([torch.int32, torch.float][rank])) if WITH_TORCH else (None, None)
    )
    replace(monkeypatch, target)
    if not WITH_TORCH:
        raise ValueError("as it should")
    group.allreduce([total]).wait()
