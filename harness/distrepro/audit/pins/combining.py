"""Joins what one file says about a package in several places, as an installer would."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from distrepro.audit.pins.model import Alternatives, Pin
from distrepro.errors import UserError
from distrepro.grouping import grouped

MAX_PINS_A_PACKAGE = 200


def effective_pins(pins: Iterable[Pin], packages: Container[str]) -> list[Pin]:
    """The pins of `packages`, each range narrowed by the others that hold wherever it does."""
    groups: dict[str, dict[Pin, Pin]] = defaultdict(dict)
    for pin in pins:
        if pin.package in packages:
            groups[pin.package].setdefault(replace(pin, where=""), pin)
            if len(groups[pin.package]) > MAX_PINS_A_PACKAGE:
                raise UserError(
                    f"{pin.where}: {pin.package} has more than the limit of {MAX_PINS_A_PACKAGE} pins"
                )
    return [pin for group in groups.values() for pin in _joined(_narrowed(list(group.values())))]


def _joined(pins: Iterable[Pin]) -> Iterable[Pin]:
    """Pins that allow the same versions become one, which applies wherever any of them does."""
    for alike in grouped(pins, lambda pin: (frozenset(_limits(pin)), pin.unreleased)).values():
        conditions = dict.fromkeys(pin.condition for pin in alike)
        yield replace(alike[0], condition="" if "" in conditions else " or ".join(conditions))


def _limits(pin: Pin) -> Iterable[Alternatives]:
    return (rule for rule in pin.rules if all(rule))  # an empty specifier allows any version


def _narrowed(pins: Sequence[Pin]) -> Iterable[Pin]:
    ranges_done = set()
    for pin in pins:
        applying = [
            other for other in pins if not other.standalone and other.condition in ("", pin.condition)
        ]
        if pin.unreleased:
            yield pin
        elif any(other.unreleased for other in applying):
            continue  # what gets installed is that source, whatever its version says
        elif pin.standalone or pin.exact:
            yield pin
        elif pin.condition not in ranges_done and not any(other.exact for other in applying):
            ranges_done.add(pin.condition)
            yield replace(
                pin,
                text=",".join(dict.fromkeys(other.text for other in applying if other.text)),
                rules=tuple(rule for other in applying for rule in other.rules),
            )
