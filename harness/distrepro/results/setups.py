"""What a result ran with. One release can have results from several set-ups, and they may disagree."""

from collections.abc import Callable, Iterable

from distrepro.results.model import Result
from distrepro.versions import parse_release

_NOT_PACKAGES = ("python", "platform", "backend", "dependencies", "with")


def backend_of(result: Result) -> str:
    """A result that names none is from the CPU, or from no run at all."""
    return "nccl" if result.environment.get("backend") == "nccl" else "gloo"


def dependency_versions(result: Result) -> dict[str, str]:
    others = result.environment.keys() - {*_NOT_PACKAGES, result.package}
    return {name: str(version) for name, version in result.environment.items() if name in others}


def setup_of(result: Result) -> dict[str, object]:
    """Without how the versions were chosen, and without the labels of their builds."""
    machine = {name: result.environment.get(name) for name in ("python", "platform")}
    versions = {name: parse_release(text) or text for name, text in dependency_versions(result).items()}
    return {"backend": backend_of(result), "world_size": result.world_size, **versions, **machine}


def preferring(
    results: Iterable[Result],
    wishes: Iterable[Callable[[Result], bool]],
    suffices: Callable[[list[Result]], object] = bool,
) -> list[Result]:
    """Those that meet each wish in turn. A wish that would leave too few is passed over."""
    kept = list(results)
    for wish in wishes:
        if suffices(narrowed := list(filter(wish, kept))):
            kept = narrowed
    return kept


def most_alike(results: Iterable[Result], model: Result) -> list[Result]:
    """Where no set-up is the model's, the usual one is nearest."""

    def sharing(name: str, value: object) -> Callable[[Result], bool]:
        return lambda result: setup_of(result).get(name) == value

    wishes = [sharing(name, value) for name, value in setup_of(model).items()]
    return preferring(results, [*wishes, lambda result: "with" not in result.environment])
