"""What a project's words and configurations suggest that it does. They rank bugs, and never clear one."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distrepro.audit.project import Project
from distrepro.audit.triggers import certain_values, ruled_out_by
from distrepro.cases.features import FEATURES
from distrepro.cases.model import Case
from distrepro.configurations.deepspeed_file import ZERO
from distrepro.configurations.model import Configuration, Value
from distrepro.configurations.reading import read_configuration
from distrepro.errors import UserError
from distrepro.files import read_text

MAX_FILE_BYTES = 2**20  # a larger one is data
MAX_BYTES = 200 * 2**20  # of all the files that are read for signs

_SPACED = bytes(code if re.match(r"\w", chr(code), re.A) else ord(" ") for code in range(256))
_NOT_TRAINING = re.compile(r"(tests?|docs?)([-_].*)?")


@dataclass(frozen=True)
class Signs:
    places: Mapping[str, str] = field(default_factory=dict)  # by word, the first file that has it
    settings: Sequence[Mapping[str, Value]] = ()  # what each configuration is certain to give DeepSpeed
    configurations: Sequence[Path] = ()
    has_source: bool = False

    def weigh(self, case: Case) -> tuple[list[str], list[str]]:
        """What speaks for the project's meeting the bug, and what the bug needs of which there is no sign."""
        ways = [name for name in case.features if FEATURES[name].is_way]
        needs = {" or ".join(ways): " ".join(FEATURES[name].signs for name in ways).split()} if ways else {}
        needs |= {name: FEATURES[name].signs.split() for name in case.features if name not in ways}
        needs |= {" or ".join(case.signs): list(case.signs)} if case.signs else {}
        seen = {
            need: next((word for word in words if word in self.places), "") for need, words in needs.items()
        }
        found = [f"{word} in {self.places[word]}" for word in dict.fromkeys(seen.values()) if word]
        missing = [need for need, word in seen.items() if not word]
        if case.settings and any(self.settings) and not self.configured_for(case):
            missing.append("its settings")
        return found, missing

    def configured_for(self, case: Case) -> int:
        """How many of the settings that the bug needs are stated together in one configuration."""
        able = (values for values in self.settings if not ruled_out_by(case, values))
        return max((len(case.settings.keys() & values) for values in able), default=0)


def signs_in(projects: Iterable[Project], given: Sequence[Configuration]) -> Signs:
    """Configurations that are `given` take the place of those that are found."""
    sources = [
        path
        for project in projects
        for path in project.sources
        if not any(map(_NOT_TRAINING.fullmatch, path.relative_to(project.anchor.parent).parts[:-1]))
    ]
    named = [path for each in given for path in (each.path, each.nested) if path]
    places: dict[str, str] = {}
    configurations = list(given)
    for path, words in _words_by_file([*named, *sources]):
        if path.suffix != ".py" and words & {"zero_optimization", "distributed_type"}:
            words.discard("zero_optimization")  # in code it stands for any stage; a file tells which
            if path not in named:
                if given:
                    continue
                with contextlib.suppress(UserError):  # such as a template, whose words still count
                    configurations.append(read_configuration(path))
        places |= dict.fromkeys(words.difference(places), str(path))
    settings = list(map(certain_values, configurations))
    for each, values in zip(configurations, settings, strict=True):
        if (stage := values.get(ZERO + "stage")) is not None:
            places.setdefault(f"zero{stage}", str(each.path))
    return Signs(places, settings, [each.path for each in configurations], has_source=bool(sources))


def _words_by_file(paths: Iterable[Path]) -> Iterator[tuple[Path, set[str]]]:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError, UserError):  # a file that is no text has no words
            if os.path.isfile(path) and (size := path.stat().st_size) <= MAX_FILE_BYTES:
                total += size
                yield path, set(read_text(path).encode().translate(_SPACED).decode().split())
        if total > MAX_BYTES:
            raise UserError(
                f"the source is larger than the limit of {MAX_BYTES // 2**20} MiB; name a smaller folder"
            )
