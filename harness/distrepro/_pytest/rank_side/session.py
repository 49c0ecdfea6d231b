"""pytest as the zygote and the ranks run it: the user's own arguments, with everything that reports off."""

import os
import sys
from collections.abc import Callable, Generator
from typing import Any

import pytest

from distrepro._pytest.addresses import AddressBook
from distrepro._pytest.messages import Settings
from distrepro._pytest.rank_side.runner import RankTestRunner, warm_up
from distrepro._pytest.terminal import silence
from distrepro.frameworks import accelerate
from distrepro.ranks.worker.channel import Channel
from distrepro.ranks.worker.forking import fork_safety, rank_variables
from distrepro.ranks.worker.forking.zygote import serve
from distrepro.ranks.worker.rank import RankProcess
from distrepro.ranks.worker.watching.import_hooks import when_imported

# The supervisor selects the tests and writes the reports.
_OVERRIDES: dict[str, Any] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "distload", "looponfail"), False),
    **dict.fromkeys(("stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("deselect", "xmlpath", "basetemp", "debug", "pastebin", "numprocesses"), None),
    **dict.fromkeys(("htmlpath", "report_log"), None),
    **dict.fromkeys(("capture", "dist"), "no"),
    "log_file": os.devnull,
    "maxfail": 0,
    "tx": [],
    "cov_source": [],
}


def run_zygote(channel: Channel, lifeline: int) -> None:
    has_collected = False

    def become_rank() -> RankProcess:
        nonlocal has_collected
        has_collected = True
        warm_up()
        return serve(channel, lifeline)

    fork_safety.watch_imports()
    status = _run_pytest(channel, become_rank)
    if rank_variables.readers and not has_collected:  # it may want another world than a zygote is told of
        name, reader = next(iter(rank_variables.readers.items()))
        fork_safety.forbid(f"{reader} reads {name} at import, and pytest then stopped in the zygote")
        serve(channel, lifeline)
    os._exit(status)


def run_rank(process: RankProcess) -> None:
    if process.config.framework == "jax":
        process.join()  # before any import can start a backend
    os._exit(_run_pytest(process.channel, lambda: process))


def _run_pytest(channel: Channel, become_rank: Callable[[], RankProcess]) -> int:
    """Returns only if pytest does not get to run tests."""
    if not (settings := channel.receive(Settings)):
        return 1
    os.environ["DISTREPRO_RANK_SIDE"] = "1"
    when_imported(accelerate.STATE_MODULE, accelerate.join_ranks_on_cpu)
    sys.path[:] = settings.sys_path
    sys.argv = ["pytest", *settings.arguments]
    try:
        return pytest.main(sys.argv[1:], [*settings.plugins, RankSide(settings, become_rank)]) or 1
    except SystemExit as request:
        print(f"an import called sys.exit({request.code!r})", file=sys.stderr)
        return 1


class RankSide:
    __name__ = "distrepro-rank-side"
    process: RankProcess

    def __init__(self, settings: Settings, become_rank: Callable[[], RankProcess]) -> None:
        self._settings, self._become_rank = settings, become_rank
        self._addresses = AddressBook()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        _override(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        _override(config.option)
        config.pluginmanager.register(self._addresses)
        if config.pluginmanager.has_plugin("rerunfailures"):  # it would run one rank again without its peers
            config.pluginmanager.unregister(name="rerunfailures")
            config.addinivalue_line("markers", "flaky: has no effect on ranks")
        whole_files = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        config.args = list(self._settings.files or whole_files)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._end_silence = silence(session.config)  # pytest's header is not the test's output

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        print(self._end_silence())  # it never got to the tests, and this says why

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, None, None]:
        """Never returns, so that no plugin writes its report from here."""
        config = session.config
        self._end_silence()
        if self._settings.xdist_worker:
            vars(config)["workerinput"] = self._settings.xdist_worker  # for the `worker_id` fixture
        runner = RankTestRunner(session, self._addresses)
        self.process = self._become_rank()
        runner.work(self.process, self._settings.coverage)
        yield


def _override(namespace: Any) -> None:
    vars(namespace).update({name: value for name, value in _OVERRIDES.items() if hasattr(namespace, name)})
