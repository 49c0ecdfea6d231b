"""Turns a file's entries into settings, by a table of what each key takes."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from distrepro.configurations.model import AUTO, Entry, Setting, Value
from distrepro.errors import UserError
from distrepro.text import one_line

_LARGEST = 1e30
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


@dataclass(frozen=True)
class Check:
    expected: str
    read: Callable[[str], Value]  # from the value as text; None or ValueError for one that does not fit
    is_word: bool = False
    values: tuple[Value, ...] = ()  # all that it takes, where they are few


def whole(least: int, most: float = _LARGEST) -> Check:
    def read(text: str) -> int | None:
        number = float(text)
        return int(number) if least <= number <= most and number.is_integer() else None

    limits = f"from {least} to {most}" if most < _LARGEST else f"of at least {least}"
    values = tuple(range(least, int(most) + 1)) if most < _LARGEST else ()
    return Check(f"a whole number {limits}", read, values=values)


def one_of(*words: str, **aliases: Value) -> Check:
    meanings = {word.lower(): word for word in words} | {word.lower(): each for word, each in aliases.items()}
    expected = f"one of {', '.join(words or aliases)}"
    return Check(expected, lambda text: meanings.get(text.lower()), is_word=True, values=words)


FLAG = Check("true or false", lambda text: _TRUTHS.get(text.lower()), values=(False, True))
SIZE = whole(0)
COUNT = whole(1)
NUMBER = Check("a number of at least 0", lambda text: float(text) if 0 <= float(text) <= _LARGEST else None)
NAME = Check("a name", lambda text: text.lower() if text.isidentifier() else None, is_word=True)


@dataclass(frozen=True)
class Schema:
    checks: Mapping[str, Check]  # by today's key; or by an older one, where that takes other values
    sections: Collection[str]
    today: Callable[[str], str]  # from an older or another spelling of a key
    takes_auto: Callable[[str], bool]
    takes_text: Callable[[str], bool]  # whether "2" and "false" count as 2 and false

    def settings(self, entries: Iterable[Entry]) -> list[Setting]:
        found = [setting for entry in entries if (setting := self._setting(entry))]
        first: dict[str, Setting] = {}
        for each in (each for each in found if each.value is not None):
            if (other := first.setdefault(each.key, each)).value != each.value:
                raise UserError(f"{each.where}: {each.name} contradicts {other.name}; keep one of them")
        return found

    def _setting(self, entry: Entry) -> Setting | None:
        name, key, where = entry.name, self.today(entry.name), entry.where
        if entry.is_replaced:
            return Setting(name, key, None, False, where, ignored="the file gives it again further down")
        if name in self.sections and entry.value in (None, {}):
            return None
        if check := self._check(name):
            value, is_text = self._value(entry, key, check), isinstance(entry.value, str)
            return Setting(name, key, value, True, where, _text(entry.value), is_text=is_text)
        if name in self.sections:
            raise _wrong(where, name, "a table of settings", entry.value)
        for parent in (replace(entry, keys=entry.keys[:length]).name for length in range(1, len(entry.keys))):
            if parent not in self.sections and (check := self._check(parent)):
                raise _wrong(where, parent, check.expected, {})
        return Setting(name, key, None, False, where)

    def _check(self, name: str) -> Check | None:
        return self.checks.get(name) or self.checks.get(self.today(name))

    def _value(self, entry: Entry, key: str, check: Check) -> Value:
        value = entry.value
        if value is None or (value == AUTO and self.takes_auto(key)):
            return value and AUTO
        may_be_text = check.is_word or self.takes_text(key)
        if isinstance(value, int | float) or (isinstance(value, str) and may_be_text):
            with contextlib.suppress(ValueError):
                if (checked := check.read(_text(value))) is not None:
                    return checked
        raise _wrong(entry.where, entry.name, check.expected, value)


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST:
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value)


def _wrong(where: str, name: str, expected: str, value: object) -> UserError:
    if isinstance(value, list | dict):
        found = "a list" if isinstance(value, list) else "a table"
    else:
        found = one_line(json.dumps(value), 60)
    return UserError(f"{where}: {name} must be {expected}, not {found}")
