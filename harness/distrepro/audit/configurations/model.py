"""What a configuration file says, in one spelling for each setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from distrepro.hunting.example import Value

AUTO = "auto"  # the training script fills it in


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
