"""Real releases, for the tests and the benchmarks."""

from collections.abc import Iterable

from distrepro.environments.builder import Environments, Recipe
from distrepro.environments.requirements import framework_of, package_name
from distrepro.environments.targets import Target
from distrepro.ranks.interpreter import Interpreter


def interpreter_for(package: str, version: str, chosen: Iterable[str] = ()) -> Interpreter:
    """The interpreter of one release, with `chosen` beside it. Built on first use."""
    name = package_name(package)
    recipe = Recipe(framework_of(name), chosen=tuple(chosen))
    return Environments().build(Target(name, version), recipe).interpreter
