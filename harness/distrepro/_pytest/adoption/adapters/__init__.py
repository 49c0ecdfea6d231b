"""A module for each harness."""

from typing import Any, Protocol

from distrepro._pytest.adoption.adapters import deepspeed, torch_continuous, torch_spawn, torch_test_case
from distrepro._pytest.adoption.adopter import Adopter


class Adapter(Protocol):
    MODULE: str | None  # the harness's; None where suites have their own copy, and every module is offered

    def install(self, adopter: Adopter, module: Any) -> None:
        """Have the harness start its processes through `adopter.start`, and wait through the launch."""


ADAPTERS: list[Adapter] = [torch_test_case, torch_continuous, torch_spawn, deepspeed]
