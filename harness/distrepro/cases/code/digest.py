"""A hash of all the code that a case and its fix can reach, and of nothing else."""

import ast
import copy
import hashlib
import importlib.util
import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import MISSING, fields
from pathlib import Path

from distrepro.cases.code.canonical import canonical, without_prose
from distrepro.cases.code.effects import Function, acts_on_import
from distrepro.cases.code.reach import OURS, Definition, Import, Module, Reach, imported_name, top
from distrepro.cases.code.scopes import bound_names, global_names
from distrepro.cases.model import Case

_PROSE = ("title", "when", "harm", "link", "workaround", "settings", "found_by")
_CASE_MODULE = "<case>"
_INVARIANTS = "distrepro.invariants"  # the rest of distrepro is the runner, which is no part of a case
_PATCHES = ("distrepro_fixes._patching", "Patches")  # a bundled fix is handed one
_MODULE_NAME = re.compile(r"\w{1,100}(\.\w{1,100}){0,9}")
_parsing = threading.Lock()  # before Python 3.13, two threads in `ast.parse` can raise SystemError


def digest_of(case: Case, source: bytes, folder: Path, fix_module: str | None) -> str:
    code = _ReachableCode(case, folder)
    try:
        with _parsing:
            described = code.describe(source, fix_module)
    except (SyntaxError, ValueError, RecursionError, PermissionError):
        # The ranks may run a Python that can read it, so every byte that they might use counts.
        beside = [path.read_bytes() for path in sorted(folder.glob("*.py")) if _is_readable(path)]
        described = [ascii(each) for each in (source, *beside, *code.sources_read())]
    facts = {each.name: getattr(case, each.name) for each in fields(Case) if each.name not in _PROSE}
    usual = {each.name: each.default for each in fields(Case) if each.default is not MISSING}
    declared = {name: value for name, value in facts.items() if value and value != usual.get(name)}
    return hashlib.sha256(json.dumps([declared, described], sort_keys=True).encode()).hexdigest()[:16]


class _ReachableCode(Reach):
    """Definitions are numbered as they are met, so their names and their modules' leave no trace."""

    def __init__(self, case: Case, folder: Path) -> None:
        super().__init__(folder, {})
        self._case = case
        self._numbers: dict[Definition, int] = {}
        self._undescribed: list[Definition] = []
        self._ambiguous: set[Module] = set()  # their imports give one name several meanings
        self._loaded: list[Module] = []
        self._imported: set[str] = set()  # third-party modules, since the last statement that acted
        self._acts: list[object] = []
        self._described: set[ast.stmt] = set()

    def describe(self, source: bytes, fix_module: str | None) -> list[object]:
        self._sources[_CASE_MODULE] = importlib.util.decode_source(source)
        own = self._module(_CASE_MODULE)
        roots = [(own, name) for name in ("control", "trigger", "fix")]
        if self._case.workaround:  # without it, a function of that name is a helper like any other
            roots.append((own, "workaround"))
        self._load(own)
        if fix_module:
            fix = self._module(fix_module)
            self._load(fix)
            roots += [(fix, "install"), (fix, "REPLACEMENT"), (self._module(_PATCHES[0]), _PATCHES[1])]
        described: list[object] = [
            [name, self._reference(self._use(module, name))]
            for module, name in roots
            if name in module.bindings or name in module.links
        ]
        while self._undescribed:
            described.append(self._definition(self._undescribed.pop(0)))
        return [described, self._acts, sorted(self._imported)]

    def sources_read(self) -> list[str]:
        return [source for _, source in sorted(self._sources.items()) if source]

    def _parse(self, source: str, name: str) -> list[ast.stmt]:
        return without_prose(ast.parse(source, name))

    def _is_followed(self, name: str) -> bool:
        if top(name) == "distrepro":
            return f"{name}.".startswith(f"{_INVARIANTS}.")
        is_the_package = top(name) == self._case.package.replace("-", "_")  # the installed one comes first
        return not is_the_package and super()._is_followed(name)

    def _add_links(self, module: Module, links: dict[str, str]) -> None:
        for name, target in links.items():
            if module.links.setdefault(name, target) != target:
                self._ambiguous.add(module)

    def _load(self, module: Module) -> None:
        """Describes what importing the module does, in the order that it happens."""
        if module in self._loaded:
            return
        self._loaded.append(module)
        package = module.name.rpartition(".")[0]
        if package and top(package) not in OURS:
            self._load(self._module(package))
        for node in module.body:
            if isinstance(node, Import):
                self._imported.update(_third_party(node))
                self._load_followed(module, node)
            elif self._runs_in_order(module, node):
                self._described.add(node)
                self._act([self._statement(module, node)])
        if module in self._ambiguous or module.links.keys() & module.bindings.keys():
            # Which meaning a name has is then settled only as the code runs.
            imported = [each for loaded in module.followed.values() for each in loaded]
            self._act([module.source, *(self._reference(self._whole(each)) for each in (module, *imported))])

    def _load_followed(self, module: Module, node: Import) -> None:
        for imported in module.followed.get(node, ()):
            self._load(imported)
            if top(imported.name) not in OURS and not _is_mentioned(imported, module):
                self._act([self._reference(self._whole(imported))])  # it can only be there for what it does

    def _runs_in_order(self, module: Module, node: ast.stmt) -> bool:
        names = list(bound_names(node))
        if module.name == _CASE_MODULE and not isinstance(node, Function | ast.ClassDef):
            return names != ["CASE"]
        return acts_on_import(node) or any(len(module.bindings[name]) > 1 for name in names)

    def _act(self, forms: list[object]) -> None:
        self._acts += [sorted(self._imported), *forms]
        self._imported.clear()

    def _reference(self, definition: Definition) -> object:
        module, name = definition.module, definition.name
        bindings = module.bindings.get(name or "", [])
        if name and bindings and all(isinstance(node, Import) for node in bindings):
            return [
                *dict.fromkeys(imported_name(node, name) for node in bindings if isinstance(node, Import))
            ]
        if definition not in self._numbers:
            self._numbers[definition] = len(self._numbers)
            self._undescribed.append(definition)
        # A symptom can name a function on the stack, or an exception's class.
        shows = name and re.search(rf"\b{re.escape(name)}\b", self._case.symptom)
        return [self._numbers[definition], name if shows else ""]

    def _definition(self, definition: Definition) -> object:
        module = definition.module
        if definition.name is None:
            names = sorted({*module.bindings, *module.links} - {"CASE"})
            return [[name, self._reference(self._use(module, name))] for name in names]
        # A statement that acts is described in its turn, with a reference to what it defines.
        return [
            self._statement(module, node)
            for node in module.bindings.get(definition.name, ())
            if node not in self._described
        ]

    def _statement(self, module: Module, statement: ast.stmt) -> object:
        self._keep(module, statement)

        def stand_in(node: ast.AST) -> object:
            if isinstance(node, ast.expr) and node in self._mentions:
                return self._reference(self._mentions[node])
            if isinstance(node, Import) and node in module.followed:
                self._load_followed(module, node)
                return None if node.names else ()
            if isinstance(node, ast.Global):
                return ["global", [name for name in node.names if name not in module.bindings]]
            if node is statement and isinstance(node, Function | ast.ClassDef):
                unnamed = copy.copy(node)
                unnamed.name = ""
                return [self._reference(self._use(module, node.name)), canonical(unnamed, stand_in)]
            return None

        hidden = [self._reference(self._whole(each)) for each in self._reached_by_text(module, statement)]
        return [canonical(statement, stand_in), hidden]

    def _reached_by_text(self, module: Module, statement: ast.stmt) -> Iterator[Module]:
        """The modules in which the statement may look names up while it runs."""
        if _looks_up_own_names(statement):
            yield module
        for node in ast.walk(statement):
            text = node.value if isinstance(node, ast.Constant) else None
            if isinstance(text, str) and self._names_a_helper(text):
                self._load(self._module(text))
                yield self._module(text)

    def _names_a_helper(self, text: str) -> bool:
        is_name = _MODULE_NAME.fullmatch(text) and text not in (*OURS, "__init__")
        return bool(is_name) and self._is_followed(text) and self._source(text) is not None


def _looks_up_own_names(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        match node:
            case (
                ast.Call(ast.Name("eval" | "exec" | "globals"))
                | ast.Call(ast.Name("locals" | "vars"), [])
                | ast.Subscript(_, ast.Name("__name__"))
            ):
                return True
    return False


def _third_party(node: Import) -> Iterator[str]:
    """Importing one of these can patch the package, whether or not its name is used."""
    for alias in node.names:
        name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
        if top(name) not in sys.stdlib_module_names and top(name) not in OURS:
            yield name


def _is_mentioned(imported: Module, module: Module) -> bool:
    names = {chain[0].id for node in module.body for chain in global_names(node)}
    passes_on = imported.name.startswith(f"{module.name}.")  # a package, for its own modules
    return passes_on or any(top(module.links[name]) == top(imported.name) for name in names & {*module.links})


def _is_readable(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK)
