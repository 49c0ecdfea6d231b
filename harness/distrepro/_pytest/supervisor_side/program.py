"""The zygote of a pytest run: when it starts, what it imports, and whether it may fork."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from distrepro._pytest.options import KEY
from distrepro.ranks.supervisor.zygote_handle import BARE_PROGRAM, CAN_FORK, Program, Zygote, ZygoteLost


class Zygotes:
    def __init__(self, config: pytest.Config, note: Callable[[str], None]) -> None:
        self._note = note
        self._start = config.stash[KEY].start
        self._forks = self._start == "fork" or (self._start == "auto" and CAN_FORK)
        self._program = _pytest_program(config)
        self._zygote: Zygote | None = None
        self._wanted: dict[str, None] = {}
        self._loaded: set[str] | None = None  # None until the zygote has answered once

    def warm_up(self) -> Zygote:
        if self._zygote is None:
            self._zygote = Zygote(
                self._program if self._forks else replace(self._program, module=BARE_PROGRAM)
            )
        return self._zygote

    def want(self, modules: Iterable[str | None]) -> None:
        """Have the zygote import these before it forks again."""
        self._wanted |= dict.fromkeys(filter(None, modules))

    @property
    def wanted(self) -> list[str]:
        return list(self._wanted)

    def can_fork_at_once(self, framework: str | None) -> bool:
        needed = {*self._wanted, *filter(None, [framework])}
        return self._forks and self._loaded is not None and needed <= self._loaded

    def ready(self, framework: str | None, files: Sequence[str] = ()) -> tuple[Zygote, Program | None]:
        """The zygote, and what fresh interpreters run where it cannot fork. Those collect only `files`."""
        self.want([framework])
        if self._zygote and self._loaded is not None and not self._zygote.is_alive():
            self._note("the zygote died, and a new one was started")
            self.close()
        zygote = self.warm_up()
        if not self._forks:
            self._loaded = set()
            return zygote, replace(self._program, settings={**self._program.settings, "files": list(files)})
        if not self.can_fork_at_once(framework):
            try:
                unsafe = zygote.ask(preload=self.wanted)["unsafe"]
            except ZygoteLost:
                self.close()
                raise
            self._loaded = set(self._wanted)
            if unsafe and self._start == "auto":
                self._note(f"ranks start as fresh interpreters, which is slower, since {unsafe}")
                self._forks = False
                self.close()
                return self.ready(framework, files)
        return zygote, None

    def close(self) -> None:
        if self._zygote:
            self._zygote.close()
        self._zygote = self._loaded = None


def _pytest_program(config: pytest.Config) -> Program:
    invocation = config.invocation_params
    settings = {
        "arguments": list(map(os.fspath, invocation.args)),
        "plugins": [plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
        "sys_path": list(map(os.fspath, sys.path)),
        "worker": getattr(config, "workerinput", None),
        "coverage": _coverage_settings(config),
    }
    return Program(
        sys.executable, "distrepro._pytest.rank_side.session", (), settings, {}, str(invocation.dir)
    )


def _coverage_settings(config: pytest.Config) -> dict[str, Any] | None:
    """The ranks write data files beside pytest-cov's own, which it combines at the end."""
    controller = getattr(config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
    if not controller or not controller.cov:
        return None
    return {
        "source": controller.cov_source,
        "branch": controller.cov_branch,
        "config_file": controller.cov_config,
        "data_file": os.path.join(controller.topdir, controller.cov.config.data_file),
    }
