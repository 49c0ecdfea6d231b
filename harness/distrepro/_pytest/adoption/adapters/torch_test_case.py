"""torch's `MultiProcessTestCase`, and so `DTensorTestBase` and `FSDPTest`: new processes for each test."""

from typing import Any

from distrepro._pytest.adoption.adopter import Adopter
from distrepro._pytest.adoption.launch import Launch, LaunchSpec


def install(adopter: Adopter, module: Any) -> None:
    harness = module.MultiProcessTestCase
    start, join = harness._start_processes, harness._join_processes

    def start_processes(test: Any, *arguments: Any, **keywords: Any) -> None:
        spec = LaunchSpec(
            int(test.world_size),
            [module.__name__],
            module.get_timeout(test.id()),
            test.TEST_ERROR_EXIT_CODE,
            [skip.exit_code for skip in module.TEST_SKIPS.values()],
        )
        adopter.start(spec, lambda: start(test, *arguments, **keywords))

    def join_processes(test: Any, function: Any) -> None:
        if not (launch := Launch.of(test.processes)):
            if test.processes:
                adopter.leave_alone("its class starts the processes itself")
            join(test, function)
            return
        special = getattr(test, "special_return_code_checks", ())  # torch 2.6 has none
        expects_exits = function in test.skip_return_code_checks or function in special

        def has_failed() -> bool:
            codes = launch.exit_codes
            has_crashed = not expects_exits and any(codes[rank] is not None for rank in launch.culprits())
            return has_crashed or test.TEST_ERROR_EXIT_CODE in codes

        with launch.judged(tolerates_faults=expects_exits):
            launch.wait(has_failed)
            launch.supervision.wind_down()
            join(test, function)

    adopter.patch(harness, "_start_processes", start_processes)
    adopter.patch(harness, "_join_processes", join_processes)
