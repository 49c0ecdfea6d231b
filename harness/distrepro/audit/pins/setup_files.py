"""setup.py and setup.cfg. Neither is run: in setup.py, every string that is a requirement counts."""

import ast
import configparser
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from distrepro.audit.pins.model import Pin
from distrepro.audit.pins.requirements import Reader, parse_requirement
from distrepro.errors import UserError
from distrepro.text import one_line

_NAMED = re.compile(r"[A-Za-z][\w.-]*(\[[\w, -]*\])? *")
_VERSIONED = re.compile(_NAMED.pattern + r"(\(? *[<>=!~]=? *\d|@ *\w+[+:])")
_NO_REQUIREMENTS = ("keywords", "packages", "py_modules", "setup_requires")


def setuptools_pins(path: Path, text: str) -> list[Pin]:
    return list(_from_cfg(path, text)) if path.suffix.lower() == ".cfg" else _from_script(path, text)


def _from_cfg(path: Path, text: str) -> Iterator[Pin]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text, str(path))
    except configparser.Error as error:
        raise UserError(f"{path} is not a valid setup.cfg: {one_line(str(error))}") from error
    lists = {"": parser.get("options", "install_requires", fallback="")}
    if parser.has_section("options.extras_require"):
        lists |= {f"extra {name}": value for name, value in parser.items("options.extras_require")}
    for label, value in lists.items():
        if value.startswith("file:"):
            value = "\n".join(f"-r {name}" for name in value.removeprefix("file:").split(","))
        elif "\n" not in value:  # setuptools splits a single line at its semicolons, unless a marker follows
            value = re.sub(r";(?!\s*(python_|sys_|platform_|os_name|implementation_))", "\n", value)
        for line in value.split("\n"):
            for pin in Reader().line_pins(line, path, str(path)):
                yield replace(pin, condition=", ".join(filter(None, [label, pin.condition])))


def _from_script(path: Path, text: str) -> list[Pin]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid Python: {one_line(str(error))}") from error
    # Which branch the script takes is not known, so no pin narrows another.
    found = [replace(pin, standalone=True) for pin in _strings(tree, path)]
    versioned = {pin.package for pin in found if pin.text or pin.unreleased}
    return [pin for pin in found if pin.text or pin.unreleased or pin.package not in versioned]


def _strings(tree: ast.AST, path: Path) -> Iterator[Pin]:
    """A bare name counts only in a list. One whose version is computed allows any."""
    waiting: list[tuple[ast.AST, bool]] = [(tree, False)]
    while waiting:
        node, is_listed = waiting.pop()
        match node:
            case ast.keyword(arg=name) if name in _NO_REQUIREMENTS:
                pass
            case ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start))) if (
                named := re.match(f"({_NAMED.pattern})[<>=!~]=", start)
            ):
                yield parse_requirement(named[1].strip(), f"{path}:{node.lineno}")
            case ast.Constant(str(value)):
                for line in map(str.strip, value.split("\n")):
                    if _VERSIONED.match(line) or (is_listed and _NAMED.fullmatch(line.partition(";")[0])):
                        yield from _if_requirement(line, f"{path}:{node.lineno}")
            case _:
                children = reversed(list(ast.iter_child_nodes(node)))
                waiting += [(child, isinstance(node, ast.List | ast.Tuple)) for child in children]


def _if_requirement(line: str, where: str) -> Iterator[Pin]:
    try:
        yield parse_requirement(line.partition(" #")[0], where)
    except UserError:  # a sentence, such as "torch>=2.1 is needed"
        return
