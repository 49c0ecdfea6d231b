"""The plugin's options. Each is an ini setting too, and the command line wins."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from distrepro._pytest import option_clash
from distrepro.cases.model import MAX_REPEAT
from distrepro.errors import UserError
from distrepro.ranks.limits import DEFAULT_RANKS, DEFAULT_TIMEOUT, MAX_RANKS, checked_count, checked_seconds

_VALUES = {
    "nproc": ("N", f"Number of ranks, from 1 to {MAX_RANKS} (default: {DEFAULT_RANKS})."),
    "ranks_backend": ("auto|gloo|nccl", "torch's backend. auto: NCCL where each rank can have a GPU."),
    "ranks_timeout": ("S", f"Seconds that a test may take, without start-up (default: {DEFAULT_TIMEOUT:g})."),
    "ranks_start": (
        "auto|fork|spawn",
        "Fork ranks, or start fresh interpreters. auto: fork where it is safe.",
    ),
    "ranks_framework": (
        "torch|deepspeed|jax|none",
        "The framework of tests whose marker names none (default: torch). none starts no group.",
    ),
    "repro_json": ("PATH", "Write the cases' results here."),
    "repro_repeat": ("N", "Run each case's trigger this often, for a racy bug."),
}
_FLAGS = {
    "ranks_all": "Treat every test as marked with `ranks`.",
    "ranks_adopt": "Give our ranks to tests written for torch's or DeepSpeed's harness, or for mp.spawn.",
    "ranks_check_races": "Fail a test that uses a tensor between an asynchronous call and its wait.",
    "ranks_no_collective_check": "Do not compare the ranks' collectives.",
    "fail_on_affected": "An affected case is a failure, not an xfail.",
}


@dataclass(frozen=True)
class Options:
    nproc: int | None
    backend: str
    timeout: float | None
    start: str
    framework: str | None
    mark_all: bool
    adopt: bool
    check_collectives: bool
    check_races: bool
    repro_json: Path | None
    repeat: int | None
    fail_on_affected: bool


KEY = pytest.StashKey[Options]()


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("distrepro", "tests on several ranks")
    for name, (metavar, text) in _VALUES.items():
        if name == "nproc":  # suites that start their own processes often have one
            option_clash.add_unless_wanted(parser, group, _flag(name), metavar=metavar, help=text)
        else:
            group.addoption(_flag(name), metavar=metavar, help=text)
        parser.addini(name, text)
    for name, text in _FLAGS.items():
        group.addoption(_flag(name), action="store_true", help=text)
        parser.addini(name, text, type="bool", default=False)


def read(config: pytest.Config) -> Options:
    def number(name: str, kind: type, check: Any, *limit: int) -> Any:
        value = _given(config, name)
        with contextlib.suppress(ValueError, TypeError):
            value = kind(value)
        return None if value is None else check(value, _flag(name), *limit)

    def choice(name: str) -> str:
        allowed = _VALUES[name][0].split("|")
        if (value := _given(config, name) or allowed[0]) not in allowed:
            raise UserError(f"{_flag(name)} must be one of {', '.join(allowed)}, not {value!r}")
        return str(value)

    return Options(
        nproc=number("nproc", int, checked_count) if _owns_nproc(config) else _borrowed_nproc(config),
        backend=choice("ranks_backend"),
        timeout=number("ranks_timeout", float, checked_seconds),
        start=choice("ranks_start"),
        framework=None if choice("ranks_framework") == "none" else choice("ranks_framework"),
        mark_all=bool(_given(config, "ranks_all")),
        adopt=bool(_given(config, "ranks_adopt")),
        check_races=bool(_given(config, "ranks_check_races")),
        check_collectives=not _given(config, "ranks_no_collective_check"),
        repro_json=_results_path(config),
        repeat=number("repro_repeat", int, checked_count, MAX_REPEAT),
        fail_on_affected=bool(_given(config, "fail_on_affected")),
    )


def _owns_nproc(config: pytest.Config) -> bool:
    return any("--nproc" in option.names() for option in config._parser.getgroup("distrepro").options)


def _borrowed_nproc(config: pytest.Config) -> int | None:
    """The option is someone else's, so its default is not ours, and it may take values such as "auto"."""
    with contextlib.suppress(ValueError, TypeError, UserError):
        return checked_count(int(option_clash.as_typed(config, "--nproc") or config.getini("nproc")), "")
    return None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(config: pytest.Config, name: str) -> Any:
    value = config.getoption(name)
    if value is not None and value is not False:
        return value
    try:
        return config.getini(name) or None
    except TypeError as error:  # pytest's TOML table has types, and these settings are strings
        raise UserError(f"put the value of the setting {name} in quotes ({error})") from error
    except ValueError as error:
        raise UserError(f"the setting {name} must be true or false ({error})") from error


def _results_path(config: pytest.Config) -> Path | None:
    if not (given := _given(config, "repro_json")):
        return None
    base = config.invocation_params.dir if config.getoption("repro_json") else config.rootpath
    path = base / Path(given).expanduser()
    if path.is_dir():
        raise UserError(f"--repro-json needs a file's name, and {path} is a folder")
    return path
