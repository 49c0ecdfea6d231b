"""Lets a conftest or another plugin have an option of the same name as ours, which pytest would refuse."""

import argparse
import os
import shlex
from typing import Any

import pytest


def add_unless_wanted(parser: pytest.Parser, group: pytest.OptionGroup, flag: str, **attributes: Any) -> None:
    """Adds the option, and takes it back when someone else adds it."""
    if any(
        flag in option.names() for each in (parser._anonymous, *parser._groups) for option in each.options
    ):
        return
    group.addoption(flag, **attributes)
    ours = group.options[-1]

    def give_way_in(other: Any) -> Any:
        def addoption(*flags: str, **theirs: Any) -> None:
            if flag in flags and ours in group.options:
                _remove(parser, group, ours)
            type(other).addoption(other, *flags, **theirs)

        other.addoption = addoption
        return other

    getgroup = parser.getgroup
    give_way_in(parser)
    vars(parser)["getgroup"] = lambda *arguments, **keywords: give_way_in(getgroup(*arguments, **keywords))


def _remove(parser: Any, group: Any, option: Any) -> None:
    group.options.remove(option)
    config = parser._processopt.__self__
    for namespace in (config.option, getattr(config, "known_args_namespace", None)):
        if getattr(namespace, option.dest, ...) is None:  # our default would hide theirs
            delattr(namespace, option.dest)
    if hasattr(group, "_arggroup"):  # from pytest 9 on, argparse has it already
        (flag,) = option.names()
        group._arggroup._remove_action(parser.optparser._option_string_actions.pop(flag))


def as_typed(config: pytest.Config, flag: str) -> str | None:
    """The option's value in the user's arguments, whoever owns it and whatever they make of it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?")
    added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    known, _ = parser.parse_known_args([*added, *map(os.fspath, config.invocation_params.args)])
    return known.value  # type: ignore[no-any-return]
