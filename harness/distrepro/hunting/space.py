"""The examples that a hunt can draw."""

import json
import random
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from distrepro.errors import UserError, suggestion
from distrepro.hunting.example import RANKS, Option, Options, Value
from distrepro.text import one_line

# Plain examples reach the end of a hunt's checks, and crowded ones find the bugs that need several options.
_DENSITIES = (0.15, 0.3, 0.5)
_REDRAWS = 10
_LEFT_AS_DRAWN = 0.1  # a known trigger may also be part of another bug's
_LEFT_IF_ONE_OPTION = 0.5  # it is then a whole feature, and all of that feature's other bugs lie behind it


@dataclass(frozen=True)
class Space:
    """An example names its main options, and those others that are not at their first value."""

    options: Mapping[str, Option]
    held: Options = field(default_factory=dict)  # these are neither drawn nor shrunk

    def draw(self, seed: str, avoid: Collection[Options] = (), is_ordinary: bool = False) -> Options:
        """Bugs mask each other, so it mostly steers clear of the triggers in `avoid`."""
        generator = random.Random(seed)
        for _ in range(_REDRAWS):
            density = generator.choice(_DENSITIES)
            drawn = {name: _drawn(option, density, generator) for name, option in self.options.items()}
            left_out = self.odd_part(drawn) if is_ordinary else {}
            example = self.named({name: drawn[name] for name in drawn.keys() - left_out} | dict(self.held))
            chances = [_chance_to_stay(each) for each in avoid if contains(example, each)]
            if generator.random() < min(chances, default=1):
                break
        return example

    def named(self, values: Options) -> Options:
        return {
            name: values.get(name, option.values[0])
            for name, option in self.options.items()
            if option.main or values.get(name, option.values[0]) != option.values[0]
        }

    def odd_part(self, example: Options) -> Options:
        """What the example has that an ordinary model and an ordinary loop do not."""

        def is_usual(name: str, option: Option) -> bool:
            is_given = option.main or option.setting or name == RANKS or name in self.held
            return is_given or example[name] in (option.values[0], *option.usual)

        return {name: value for name, value in example.items() if not is_usual(name, self.options[name])}

    def removable(self, example: Options) -> list[str]:
        return [name for name in example if not self.options[name].main and name not in self.held]

    def smaller_values(self, name: str, value: Value) -> list[Value]:
        """Numbers are listed from small to large. Other values have no order worth trying."""
        values = self.options[name].values
        return list(values[1 : values.index(value)]) if _is_number(value) and value in values else []

    def unexercised(self, exercised: Collection[tuple[str, Value]]) -> dict[str, list[Value]]:
        """By option, the values that are not among `exercised`. Held options are left out."""
        missed = {
            name: [value for value in option.values if (name, value) not in exercised]
            for name, option in self.options.items()
            if name not in self.held
        }
        return {name: values for name, values in missed.items() if values}

    def values_of(self, name: str) -> Iterable[Value]:
        return [self.held[name]] if name in self.held else self.options[name].values

    def checked(self, example: Mapping[str, object]) -> Options:
        """From a user's words."""
        checked = {}
        for name, value in example.items():
            if name not in self.options:
                raise UserError(f"this hunt has no option {name!r}.{suggestion(name, self.options)}")
            option = self.options[name]
            if listed := [each for each in option.values if _is_same(each, value)]:
                checked[name] = listed[0]
            else:
                some = one_line(", ".join(map(json.dumps, option.values)))
                raise UserError(f"the option {name} cannot be {json.dumps(value)[:100]}; it takes {some}")
        return self.named(checked)


def contains(example: Options, trigger: Options) -> bool:
    return trigger.items() <= example.items()


def _chance_to_stay(trigger: Options) -> float:
    return _LEFT_IF_ONE_OPTION if len(trigger) == 1 else _LEFT_AS_DRAWN


def _drawn(option: Option, density: float, generator: random.Random) -> Value:
    if option.main:
        return generator.choice(option.values)
    leaves = generator.random() < (density if option.chance is None else option.chance)
    return generator.choice(option.values[1:]) if leaves and option.values[1:] else option.values[0]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_same(first: object, second: object) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)
