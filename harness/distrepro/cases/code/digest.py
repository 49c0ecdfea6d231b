"""A hash of the code that a case runs: its own files whole, and what they reach of ours."""

import ast
import hashlib
import importlib.util
import json
import os
import threading
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from distrepro.cases.code.reach import OURS, Import, Reach, top
from distrepro.cases.code.scopes import bound_names
from distrepro.cases.model import Case

LENGTH = 20

_PROSE = (
    *("title", "when", "harm", "link", "workaround", "settings", "found_by"),
    *("features", "signs", "at_fault", "intended", "no_patch"),
)
_CASE_MODULE = "<case>"
_parsing = threading.Lock()  # before Python 3.13, two threads in `ast.parse` can raise SystemError


def digest_of(case: Case, source: bytes, folder: Path, fix_module: str | None) -> str:
    code = _Code(folder, case.package)
    try:
        with _parsing:
            described = code.describe(importlib.util.decode_source(source), fix_module)
    except (SyntaxError, ValueError, RecursionError, PermissionError):
        # The ranks may run a Python that can read it, so every byte that they might use counts.
        beside = [path.read_bytes() for path in sorted(folder.glob("*.py")) if os.access(path, os.R_OK)]
        described = [ascii(each) for each in (source, *beside, *code.sources.values())]
    # A field at its default is left out, so that `Case` can gain one.
    facts = {each.name: getattr(case, each.name) for each in fields(Case) if each.name not in _PROSE}
    declared = {
        name: value for name, value in facts.items() if value and value != getattr(Case, name, MISSING)
    }
    text = json.dumps([declared, bool(case.workaround), described], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:LENGTH]


class _Code(Reach):
    def __init__(self, folder: Path, package: str) -> None:
        super().__init__(folder, {})
        self._package = package.replace("-", "_")

    def describe(self, source: str, fix_module: str | None) -> list[object]:
        self.sources[_CASE_MODULE] = source
        self._module(_CASE_MODULE)
        if fix_module:
            self._whole(self._module(fix_module))
            self._use(self._module("distrepro_fixes._patching"), "Patches")  # the fix is handed one
        for module in self._order:  # it grows as we go
            for node in module.body if top(module.name) not in OURS else ():
                if list(bound_names(node)) != ["CASE"]:
                    self._keep(module, node)
                    self._load_unmentioned(module.name, node)
        modules = [module for module in self._order if module.kept]
        places = {module: place for place, module in enumerate(modules)}
        meanings = [(each.name, places.get(each.module)) for each in self._mentions.values()]
        code = [_plain([node for node in module.body if node in module.kept]) for module in modules]
        return [code, meanings]

    def _load_unmentioned(self, module: str, statement: ast.stmt) -> None:
        """A helper's package runs too, and a string may name a helper to import."""
        texts = [node.value for node in ast.walk(statement) if isinstance(node, ast.Constant)]
        for name in (module.rpartition(".")[0], *texts):
            is_name = isinstance(name, str) and len(name) < 200 and name.replace(".", "_").isidentifier()
            if is_name and name != "__init__" and top(str(name)) not in OURS and self._is_followed(str(name)):
                self._module(str(name))

    def _is_followed(self, name: str) -> bool:
        if top(name) == "distrepro":  # the rest of it is the runner, which is no part of a case
            return f"{name}.".startswith("distrepro.invariants.")
        return top(name) != self._package and super()._is_followed(name)


def _plain(node: Any) -> object:
    """A syntax tree without docstrings, as lists that are the same on every Python."""
    match node:
        case list():
            return [_plain(each) for each in node if not _is_idle(each)]
        case ast.Constant(value):  # `repr` follows the Unicode version, and refuses a long number
            return hex(value) if type(value) is int else ascii(value)
        case ast.JoinedStr(parts):  # some parsers leave empty texts between the values
            return ["f", [_plain(each) for each in parts if getattr(each, "value", None) != ""]]
        case ast.AST():  # a later Python adds fields, which are empty here
            forms = {name: _plain(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
            return [type(node).__name__, forms]
    return str(node)


def _is_idle(node: Any) -> bool:
    """A docstring, or an import that has been followed."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or (isinstance(node, Import) and not node.names)
