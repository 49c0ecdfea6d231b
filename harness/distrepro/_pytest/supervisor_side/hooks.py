"""The supervising pytest's hooks. Light: the launcher is imported when a marked test turns up."""

from __future__ import annotations

import ast
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from distrepro._pytest import marker
from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.options import KEY
from distrepro._pytest.other_launchers import harness_of
from distrepro._pytest.terminal import warn
from distrepro.errors import UserError
from distrepro.ranks.worker.forking import garbage, rank_variables

if TYPE_CHECKING:
    from distrepro._pytest.supervisor_side.launcher import Launcher


class SupervisorHooks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._addresses = AddressBook()
        config.pluginmanager.register(self._addresses)
        self._launcher: Launcher | None = None
        self._said: set[str] = set()
        # Our own ranks get torchrun's variables too, and a test on them may run pytest.
        if not os.environ.get("TORCHELASTIC_RUN_ID", "distrepro-").startswith("distrepro-"):
            from distrepro._pytest.supervisor_side.under_torchrun import UnderTorchrun

            config.pluginmanager.register(UnderTorchrun(config, lambda: self.launcher), "distrepro-torchrun")

    @property
    def launcher(self) -> Launcher:
        if self._launcher is None:
            from distrepro._pytest.supervisor_side.launcher import Launcher

            self._launcher = Launcher(self._config, self._addresses, self._say)
            self._config.add_cleanup(self._launcher.close)
        return self._launcher

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """Start the zygote before the module's imports, so that both processes do them at the same time."""
        option = self._config.option
        wanted = not (self._launcher or option.collectonly or "not ranks" in option.markexpr)
        if wanted and isinstance(collector, pytest.Module) and self._is_marked(collector.path):
            garbage.collect_rarely()
            with contextlib.suppress(UserError):  # the first test meets it again, and reports it
                self.launcher.program.warm_up()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self) -> None:
        rank_variables.stop_watching()
        garbage.collect_as_usual()

    def _is_marked(self, path: Path) -> bool:
        if self._config.stash[KEY].mark_all:
            return True
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            if b"mark.ranks" in (source := path.read_bytes()):
                nodes = ast.walk(ast.parse(source))
                return any(isinstance(node, ast.Attribute) and node.attr == "ranks" for node in nodes)
        return False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not marker.is_marked(item):
            options = self._config.stash[KEY]
            if options.mark_all and not options.adopt and (harness := harness_of(item)):
                text = f"--ranks-all leaves this test alone, since {harness} starts its ranks"
                warn(item, f"{text}. See --ranks-adopt.", place=(str(item.path), 1))
            if self._launcher and hasattr(item, "case_file"):
                self._launcher.worlds.free_gpus()
            return None
        self.launcher.run(item, nextitem)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The ranks pass pytest-timeout's limit on, so that it ends in a hang report."""
        return marker.is_marked(item) or None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for note in getattr(report, "ranks_notes", ()):
            self._say(note)

    def _say(self, note: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter and note not in self._said:
            self._said.add(note)
            reporter.write_line(f"distrepro: {note}")
            reporter.flush()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._launcher:
            self._launcher.finish()
