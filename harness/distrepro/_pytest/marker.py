"""Reads `@pytest.mark.ranks`."""

import contextlib
from dataclasses import dataclass
from typing import Any

import pytest

from distrepro._pytest.options import KEY
from distrepro._pytest.other_launchers import harness_of
from distrepro.errors import UserError, suggestion
from distrepro.ranks.limits import MAX_DEVICES, checked_count, checked_seconds
from distrepro.world_config import WorldConfig

DESCRIPTION = (
    "ranks(sizes, *, timeout, framework, devices, shared, check_collectives, check_races): "
    "run the test on several ranks, with the process group ready."
)
SIZE_PARAMETER = "_ranks_size"
_KEYWORDS = ("timeout", "framework", "devices", "shared", "check_collectives", "check_races")


@dataclass(frozen=True)
class RankRequest:
    """What a test asks of its ranks."""

    config: WorldConfig
    shared: bool
    timeout: float | None


def is_marked(item: pytest.Item) -> bool:
    if not isinstance(item, pytest.Function):
        return False
    return bool(item.get_closest_marker("ranks")) or (
        item.config.stash[KEY].mark_all and not harness_of(item)
    )


def request_of(item: pytest.Item, usual_size: int) -> RankRequest:
    """Markers on the module, the class and the test add up; the closest wins."""
    options = item.config.stash[KEY].ranks
    given: dict[str, Any] = {}
    for mark in item.iter_markers("ranks"):
        given = {**mark.kwargs, **given}
    for name in given:
        if name not in _KEYWORDS:
            raise UserError(
                f"@pytest.mark.ranks has no keyword {name!r}.{suggestion(name, _KEYWORDS)} "
                f"It takes a size or a list of sizes, and {', '.join(_KEYWORDS)}."
            )
    framework = given.get("framework", item.config.stash[KEY].framework)
    if framework not in ("torch", "deepspeed", "jax", None):
        raise UserError(
            f'ranks(framework=...) must be "torch", "deepspeed", "jax" or None, not {framework!r}'
        )
    if "devices" in given and framework != "jax":
        raise UserError('ranks(devices=...) counts JAX devices, so it needs framework="jax"')
    if given.get("check_races") and framework == "jax":
        raise UserError('ranks(check_races=True) watches torch, so it cannot go with framework="jax"')
    for name in ("shared", "check_collectives", "check_races"):
        if not isinstance(given.get(name, False), bool):
            raise UserError(f"ranks({name}=...) must be True or False, not {given[name]!r}")
    size, timeout = _size(item) or options.nproc or usual_size, given.get("timeout")
    timeout = options.timeout if timeout is None else checked_seconds(timeout, "ranks(timeout=...)")
    config = options.world_config(
        framework,
        "gloo",
        world_size=size,
        devices=checked_count(given.get("devices", 1), "ranks(devices=...)", MAX_DEVICES),
        check_collectives=given.get("check_collectives", options.check_collectives),
        check_races=given.get("check_races", options.check_races and framework != "jax"),
    )
    return RankRequest(config, given.get("shared", False), timeout)


def parametrize_sizes(metafunc: pytest.Metafunc) -> None:
    with contextlib.suppress(UserError):  # the test reports it when it runs
        sizes = _sizes(metafunc.definition)
        if isinstance(sizes, list):
            metafunc.fixturenames.append(SIZE_PARAMETER)
            metafunc.parametrize(SIZE_PARAMETER, sizes, ids=[f"{size}ranks" for size in sizes])


def _size(item: pytest.Item) -> int | None:
    sizes = _sizes(item)
    if not isinstance(sizes, list):
        return sizes
    chosen = item.callspec.params.get(SIZE_PARAMETER) if hasattr(item, "callspec") else None
    if chosen is None and len(sizes) > 1:
        raise UserError("a list of sizes cannot go on a unittest.TestCase or in pytest.param: give one size")
    return chosen or sizes[0]


def _sizes(item: pytest.Item) -> int | list[int] | None:
    arguments = next((mark.args for mark in item.iter_markers("ranks") if mark.args), None)
    if arguments is None:
        return None
    if len(arguments) > 1 or arguments[0] in ([], ()):
        raise UserError("@pytest.mark.ranks takes one size, or one list of sizes such as [2, 4]")
    if isinstance(arguments[0], list | tuple):
        return [checked_count(size, "each size in @pytest.mark.ranks") for size in arguments[0]]
    return checked_count(arguments[0], "the size in @pytest.mark.ranks")
