"""The plugin's options. Each is an ini setting too, and the command line wins."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest

from distrepro._pytest import option_clash
from distrepro.errors import UserError
from distrepro.ranks.limits import checked_count
from distrepro.ranks.options import FLAGS, RankOptions, one_of, read_options

_FRAMEWORK = one_of("torch", "deepspeed", "jax", "none")


@dataclass(frozen=True)
class Options:
    ranks: RankOptions
    framework: str | None
    mark_all: bool
    adopt: bool
    repro_json: Path | None
    fail_on_affected: bool


KEY = pytest.StashKey[Options]()


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("distrepro", "tests on several ranks")

    def add(flag: str, text: str, metavar: str | None = None) -> None:
        if flag == "--nproc":  # suites that start their own processes often have one
            option_clash.add_unless_wanted(parser, group, flag, metavar=metavar, help=text)
        elif metavar:
            group.addoption(flag, metavar=metavar, help=text)
        else:
            group.addoption(flag, action="store_true", help=text)
        kind: Literal["string", "bool"] = "string" if metavar else "bool"
        parser.addini(_setting(flag), text, type=kind)

    for each in FLAGS.values():
        add(each.pytest, each.help, each.kind.metavar if each.kind else None)
    add("--ranks-framework", "For tests whose marker names none (default: torch).", _FRAMEWORK.metavar)
    add("--ranks-all", "Treat every test as marked with `ranks`.")
    add("--ranks-adopt", "Give our ranks to tests written for torch's or DeepSpeed's harness, or mp.spawn.")
    add("--repro-json", "Write the cases' results here.", "PATH")
    add("--fail-on-affected", "An affected case is a failure, not an xfail.")


def read(config: pytest.Config) -> Options:
    framework = _FRAMEWORK.read(_given(config, "--ranks-framework") or "torch", "--ranks-framework")
    return Options(
        ranks=read_options("pytest", lambda flag: _given(config, flag)),
        framework=None if framework == "none" else framework,
        mark_all=bool(_given(config, "--ranks-all")),
        adopt=bool(_given(config, "--ranks-adopt")),
        repro_json=_results_path(config),
        fail_on_affected=bool(_given(config, "--fail-on-affected")),
    )


def _setting(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _given(config: pytest.Config, flag: str) -> Any:
    if flag == "--nproc" and not _owns_nproc(config):
        return _borrowed_nproc(config)
    name = _setting(flag)
    value = config.getoption(name)
    if value is not None and value is not False:
        return value
    try:
        return config.getini(name) or None
    except TypeError as error:  # pytest's TOML table has types, and these settings are strings
        raise UserError(f"put the value of the setting {name} in quotes ({error})") from error
    except ValueError as error:
        raise UserError(f"the setting {name} must be true or false ({error})") from error


def _owns_nproc(config: pytest.Config) -> bool:
    return any("--nproc" in option.names() for option in config._parser.getgroup("distrepro").options)


def _borrowed_nproc(config: pytest.Config) -> int | None:
    """The option is someone else's, so its default is not ours, and it may take values such as "auto"."""
    with contextlib.suppress(ValueError, TypeError, UserError):
        return checked_count(int(option_clash.as_typed(config, "--nproc") or config.getini("nproc")), "")
    return None


def _results_path(config: pytest.Config) -> Path | None:
    if not (given := _given(config, "--repro-json")):
        return None
    base = config.invocation_params.dir if config.getoption("repro_json") else config.rootpath
    path = base / Path(given).expanduser()
    if path.is_dir():
        raise UserError(f"--repro-json needs a file's name, and {path} is a folder")
    return path
