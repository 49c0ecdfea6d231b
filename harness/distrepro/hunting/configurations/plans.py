"""What the hunts are asked to do for a configuration, and what becomes of each of its settings."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from distrepro.configurations.model import Setting
from distrepro.hunting.example import Option, Options, Value


class Open(Enum):
    VARIED = "the hunt draws it"
    NOT_OFFERED = "the hunt cannot run it here"


@dataclass(frozen=True)
class Use:
    """A setting stands for `option` in `hunts`. Without an option, it only selects them."""

    hunts: tuple[str, ...]
    option: str | None = None
    value: Value | Open = Open.VARIED
    change: str = ""  # how that differs from what the file asks for


@dataclass(frozen=True)
class Unused:
    reason: str


@dataclass
class Plan:
    hunts: Sequence[str] = ()  # the one that trains comes first
    uses: dict[Setting, Use | Unused] = field(default_factory=dict)
    implied: list[Use] = field(default_factory=list)  # defaults and substitutes, which yield to the settings
    remark: str = ""  # on what runs in the file's name
    untried: str = ""  # why the file's own way of training does not run at all

    def hold(self, hunt: str, options: Mapping[str, Option]) -> Options:
        """Only the hunt's own values are held, so no text of the file's ever reaches a rank."""
        wanted: dict[str, Value | Open] = {
            name: each.values[0] for name, each in options.items() if each.setting
        }
        for use in (*self.implied, *self.uses.values()):
            if isinstance(use, Use) and use.option and hunt in use.hunts:
                option = options[use.option]
                value = fitted(use.value, option)
                wanted[use.option] = option.values[0] if value is Open.NOT_OFFERED else value
        return {name: value for name, value in wanted.items() if not isinstance(value, Open)}


def fitted(wanted: Value | Open, option: Option) -> Value | Open:
    """A number becomes the nearest that the hunt's checks are made for.

    Zero means off, and is near none. One is a case of its own too, such as no scaling or every step.
    """
    if isinstance(wanted, Open):
        return wanted
    # A hunt never draws what the release lacks.
    offered = option.values[:1] if option.chance == 0 else option.values
    if wanted in offered:
        return offered[offered.index(wanted)]
    numbers = [each for each in offered if isinstance(each, int | float) and not isinstance(each, bool)]
    if option.chance == 0 or not numbers or not isinstance(wanted, int | float):
        return Open.NOT_OFFERED
    return min(numbers, key=lambda each: (each == 0, each == 1 < wanted, abs(each - wanted)))


def unused(setting: Setting, reasons: Mapping[str, str], spellings: Sequence[str]) -> Unused:
    """`reasons` gives each reason its keys, between spaces. A section's key stands for all that it holds."""
    if setting.ignored:
        return Unused(setting.ignored)
    for reason, keys in reasons.items():
        if any(setting.key == key or setting.key.startswith(f"{key}.") for key in keys.split()):
            return Unused(reason)
    if setting.is_checked:
        return Unused("the hunt has no option for it" if setting.value is not None else "it is null")
    section, _, last = setting.name.rpartition(".")
    siblings = [each.rpartition(".")[2] for each in spellings if each.rpartition(".")[0] == section]
    near = difflib.get_close_matches(last[:200], siblings, n=1, cutoff=0.85)
    return Unused("distrepro does not know it" + "".join(f"; did you mean {each}?" for each in near))
