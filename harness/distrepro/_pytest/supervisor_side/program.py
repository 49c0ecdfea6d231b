"""The program that a pytest run's ranks execute: the same pytest, with the rank side's plugin."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from distrepro._pytest.messages import Settings
from distrepro._pytest.options import KEY
from distrepro.frameworks import package
from distrepro.frameworks.records import WITHOUT_GPUS
from distrepro.ranks.cluster import gpus
from distrepro.ranks.supervisor.zygote_handle import Program
from distrepro.ranks.supervisor.zygote_pool import RankStarter, ZygotePool
from distrepro.ranks.worker.channel import Message
from distrepro.world_config import WorldConfig

RUNNER_FOLDERS = ("_pytest", "pluggy")


class StartRequest(Message):
    preload: Sequence[str]
    files: Sequence[str]  # fresh interpreters collect only these
    variables: Mapping[str, str]  # what the framework needs before its import
    sees_gpus: bool


class PytestProgram:
    def __init__(self, config: pytest.Config, note: Callable[[str], None]) -> None:
        invocation = config.invocation_params
        is_under_torchrun = config.pluginmanager.has_plugin("distrepro-torchrun")
        self.pool = ZygotePool(config.stash[KEY].ranks.start, note, 1 if is_under_torchrun else 2)
        self._options = config.stash[KEY].ranks
        self._preload: dict[str, None] = {}
        self._settings = Settings(
            arguments=list(map(os.fspath, invocation.args)),
            plugins=[plugin for plugin in invocation.plugins or () if isinstance(plugin, str)],
            sys_path=list(map(os.fspath, sys.path)),
            xdist_worker=getattr(config, "workerinput", None),
            coverage=_coverage_settings(config),
        )
        program = Program(sys.executable, "distrepro._pytest.rank_side.session", folder=str(invocation.dir))
        self._program = replace(program, settings=self._settings, hidden_folders=RUNNER_FOLDERS)
        self._programs = [self._program]

    def warm_up(self) -> None:
        size = self._options.world_size
        may_use_gpus = self._options.backend != "gloo" and len(gpus.visible_devices()) >= size
        self.pool.warm_up(self._program_for(StartRequest([], [], {}, may_use_gpus)))

    def preload(self, modules: Iterable[str | None]) -> None:
        """Have the zygote import these before it forks again."""
        self._preload |= dict.fromkeys(filter(None, modules))

    def can_fork_at_once(self, config: WorldConfig) -> bool:
        request = self.request(config, [])
        return self.pool.can_fork_at_once(self._program_for(request), request.preload, config.world_size)

    def has_one_port(self) -> bool:
        """An import has read MASTER_PORT, so every world meets on that."""
        return any(map(self.pool.reader_of_port, self._programs))

    def request(self, config: WorldConfig, files: Sequence[str]) -> StartRequest:
        on_gpus = config.backend == "nccl"
        if not config.framework:
            return StartRequest(list(self._preload), files, {}, on_gpus)
        framework = package(config.framework)
        preload = [*self._preload, framework.name, *framework.preload]
        return StartRequest(preload, files, {} if on_gpus else framework.cpu_variables, on_gpus)

    def starter(self, request: StartRequest) -> RankStarter:
        # On another machine the checkout may be elsewhere.
        settings = replace(self._settings, files=list(filter(os.path.exists, request.files)))
        program = self._program_for(request)
        return self.pool.starter(program, request.preload, replace(program, settings=settings))

    def _program_for(self, request: StartRequest) -> Program:
        """The tests may import the framework, so its variables take zygotes of their own. The user's win."""
        unset = {name: value for name, value in request.variables.items() if name not in os.environ}
        program = replace(self._program, environment=unset if request.sees_gpus else unset | WITHOUT_GPUS)
        if program not in self._programs:
            self._programs.append(program)
        return program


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
