"""conda's environment.yml, with its `pip:` list."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from distrepro.audit.pins.dialects import conda_versions, without_spaces_after_operators
from distrepro.audit.pins.model import NO_VERSION, Pin, name_on_index
from distrepro.audit.pins.parsing import check_length, unreadable
from distrepro.audit.pins.requirements import Reader
from distrepro.configurations.syntax import compose_yaml
from distrepro.errors import UserError

MAX_CHARACTERS = 2**20  # YAML is slow to parse

_SPEC = re.compile(r"([\w.+-]+)([ <>=!~].*)?")
_BRACKET_VERSION = re.compile(r"""\bversion *= *(?:["']([^"']*)|([^,\] ]*))""")
_BUILD = re.compile(r"(?<=[\w*])[ =][\w*.+]+$")
_SELECTOR = re.compile(r"sel\(\w+\)")


def pins(path: Path, text: str) -> list[Pin]:
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is larger than the limit of {MAX_CHARACTERS // 2**20} MiB for YAML")
    return without_bare_repeats(list(_environment_pins(path, text)))


def without_bare_repeats(found: Sequence[Pin]) -> list[Pin]:
    """`pytorch-gpu` beside `pytorch=2.6.0` chooses a build, and allows no other version."""
    versioned = {pin.package for pin in found if pin.standalone and pin.text and not pin.condition}
    return [
        pin
        for pin in found
        if pin.text or pin.unreleased or not (pin.standalone and pin.package in versioned)
    ]


def _environment_pins(path: Path, text: str) -> Iterator[Pin]:
    reader = Reader()
    seen: set[yaml.Node] = set()
    for node in _items(path, compose_yaml(path, text), "dependencies", seen):
        if isinstance(node, yaml.ScalarNode):
            yield conda_pin(node.value, _where(path, node))
        elif selected := _selected(node):
            yield replace(conda_pin(selected[1], _where(path, node)), condition=selected[0])
        else:
            for line in _items(path, node, "pip", seen):
                if not isinstance(line, yaml.ScalarNode):
                    raise UserError(f"{_where(path, line)}: expected a requirement; put it in quotes")
                yield from reader.line_pins(line.value, path, _where(path, line))


def _selected(node: yaml.Node) -> tuple[str, str] | None:
    """mamba's `sel(linux): name=1.2`, as its two sides."""
    if isinstance(node, yaml.MappingNode) and len(node.value) == 1:
        key, value = (side.value for side in node.value[0])
        if isinstance(key, str) and isinstance(value, str) and _SELECTOR.fullmatch(key):
            return key, value
    return None


def _items(path: Path, mapping: yaml.Node | None, key: str, seen: set[yaml.Node]) -> list[yaml.Node]:
    """The list under `key`. What an alias repeats comes once, since `seen` keeps it."""
    pairs = mapping.value if isinstance(mapping, yaml.MappingNode) else []
    lists = dict.fromkeys(value for name, value in pairs if name.value == key)
    if not lists or any(node.value and not isinstance(node, yaml.SequenceNode) for node in lists):
        where = _where(path, mapping) if mapping else path
        raise UserError(f"{where}: expected a conda environment, with a list `{key}:` here")
    items = dict.fromkeys(item for node in lists if node not in seen for item in node.value)
    seen.update(lists)
    return list(items)


def _where(path: Path, node: yaml.Node) -> str:
    return f"{path}:{node.start_mark.line + 1}"


def conda_pin(written: str, where: str) -> Pin:
    """`channel::name version build`, where `=` may stand for either space, and `[version=...]` overrides."""
    check_length(written, where)
    plain, _, brackets = written.partition("[")
    if not (spec := _SPEC.fullmatch(plain.rpartition("::")[2].strip())):
        raise unreadable(where, written, "a conda package such as name=1.2.3")
    versions, builds = _BUILD.subn("", without_spaces_after_operators(spec[2] or ""))
    if builds and re.fullmatch(r"=[^=,|]+", versions):  # with a build, the version is exact
        versions = f"={versions}"
    if override := _BRACKET_VERSION.search(brackets):
        versions = override[1] or override[2] or ""
    name = name_on_index(spec[1])
    shown = versions if versions[:1] in "<>=!~" else f" {versions}"
    try:
        return Pin(name, shown, where, (conda_versions(versions),), standalone=True)
    except ValueError:  # conda packages many things whose versions are not Python's, such as 9e
        return Pin(name, shown, where, unreleased=NO_VERSION, standalone=True)
