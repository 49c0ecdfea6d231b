"""What a configuration file says, in one spelling for each setting."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Value = bool | int | float | str | None
AUTO = "auto"  # the training script fills it in

_PLAIN_KEY = re.compile(r"[\w-]+", re.ASCII)

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Entry:
    """A value that is not a table, or an empty table. YAML's scalars are left as text."""

    keys: Keys
    value: Any
    where: str
    is_replaced: bool = False  # by a later entry of the same name

    @property
    def name(self) -> str:
        """A key with a dot in it is quoted, so that it cannot pass for two levels."""
        return ".".join(key if _PLAIN_KEY.fullmatch(key) else json.dumps(key[:100]) for key in self.keys)


@dataclass(frozen=True)
class Document:
    entries: list[Entry]
    is_yaml: bool

    def has(self, key: str) -> bool:
        return any(entry.keys[0] == key for entry in self.entries)


@dataclass(frozen=True)
class Setting:
    """Of a key that has no check, only the name is kept: its value may be a path, an address or a secret."""

    name: str  # as the file has it, with dots between its levels
    key: str  # today's name for it; DeepSpeed's, where accelerate passes it on
    value: Value
    is_checked: bool
    where: str  # the file, and for YAML the line
    shown: str = ""  # the checked value, as the file has it
    ignored: str = ""  # why the framework itself would not use it
    is_for_deepspeed: bool = False  # of an accelerate file: whether it is passed on
    is_text: bool = False  # the file has it in quotes, or is YAML


@dataclass(frozen=True)
class Configuration:
    path: Path
    owner: Literal["deepspeed", "accelerate"]
    settings: Sequence[Setting]  # with those of the DeepSpeed file that an accelerate file names
    nested: Path | None = None

    def find(self, key: str) -> Setting | None:
        """The setting that decides `key`. A null decides nothing."""
        in_force = (each for each in self.settings if not each.ignored and each.value is not None)
        return next((each for each in in_force if each.key == key), None)

    def get(self, key: str, default: Value = None) -> Value:
        return setting.value if (setting := self.find(key)) else default
