"""torch's `MultiProcContinuousTest`: the same processes run all the tests of a class."""

import functools
import types
from typing import Any

from distrepro._pytest.adoption import rank_program
from distrepro._pytest.adoption.adopter import Adopter
from distrepro._pytest.adoption.launch import Launch, LaunchSpec


def install(adopter: Adopter, module: Any) -> None:
    # torch 2.8 spells it the second way. Before that, the class starts no processes.
    harness = getattr(module, "MultiProcContinuousTest", None) or getattr(
        module, "MultiProcContinousTest", None
    )
    if not (harness and hasattr(harness, "_worker_loop")):
        return
    spawn, tear_down = harness._spawn_processes.__func__, harness.tearDownClass.__func__
    wrap = harness._worker_run_main_wait
    skip_codes = [skip.exit_code for skip in module.TEST_SKIPS.values()]

    def spawn_processes(cls: Any, size: Any) -> None:
        spec = LaunchSpec(
            int(size), [module.__name__], module.TIMEOUT_DEFAULT, None, skip_codes, _report_tests, True
        )
        adopter.start(spec, lambda: spawn(cls, size))

    def wrap_test(test: Any, function: Any) -> Any:
        own_way = wrap(test, function)

        @functools.wraps(function)
        def run(test: Any) -> None:
            if launch := Launch.of(getattr(test, "processes", ())):
                adopter.count_as_adopted()
                _wait_for_test(test, launch, own_way)
            else:
                adopter.leave_alone("its class's processes could not be adopted")
                own_way()

        return types.MethodType(run, test)

    def tear_down_class(cls: Any) -> None:
        if launch := Launch.of(vars(cls).get("processes", ())):
            with launch.judged():
                tear_down(cls)
        else:
            tear_down(cls)

    adopter.patch(harness, "_spawn_processes", classmethod(spawn_processes))
    adopter.patch(harness, "_worker_run_main_wait", wrap_test)
    adopter.patch(harness, "tearDownClass", classmethod(tear_down_class))


def _wait_for_test(test: Any, launch: Launch, own_way: Any) -> None:
    def have_all_answered() -> bool:
        ranks = zip(launch.supervision.transcript.ranks, test.completion_queues, strict=True)
        return all(rank.settled or not answers.empty() for rank, answers in ranks)

    def has_lost_a_rank() -> bool:
        return any(code is not None for code in launch.exit_codes)

    try:
        with launch.judged():
            launch.wait(lambda: have_all_answered() or launch.culprits() or has_lost_a_rank())
            if launch.culprits() or has_lost_a_rank() or launch.supervision.transcript.faulty:
                launch.supervision.wind_down()
            if has_lost_a_rank():  # the harness would wait a minute for its answer
                raise RuntimeError(f"the processes ended with the exit codes {launch.exit_codes}")
            own_way()
    finally:
        if has_lost_a_rank():
            type(test).poison_pill = True  # as after any failure, the harness skips the rest of the class
            launch.supervision.close()
        launch.next_test()


def _report_tests(process: Any) -> None:
    cls = process._target.__self__
    run_test = cls._run_test_given_id

    def run_reported(*arguments: Any, **keywords: Any) -> None:
        with rank_program.this_rank.test():
            run_test(*arguments, **keywords)

    cls._run_test_given_id = staticmethod(run_reported)
