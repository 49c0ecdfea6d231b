"""Follows names through a case's modules, and keeps only the statements that they lead to."""

import ast
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distrepro.cases.code.scopes import bound_names, global_names

Import = ast.Import | ast.ImportFrom
OURS = ("distrepro", "distrepro_repros", "distrepro_fixes")


@dataclass(eq=False)
class Module:
    name: str
    source: str
    body: list[ast.stmt]  # its imports of followed modules are left without names
    links: dict[str, str] = field(default_factory=dict)  # a name -> the followed dotted name that it imports
    followed: set[Import] = field(default_factory=set)  # the statements that made those links
    bindings: dict[str, list[ast.stmt]] = field(default_factory=dict)  # a name -> the statements that set it
    kept: list[ast.stmt] = field(default_factory=list)


@dataclass(frozen=True)
class Definition:
    module: Module
    name: str | None  # None for the module itself


class Reach:
    """Follows our own modules, and those in `folder`. A subclass says what becomes of the statements."""

    def __init__(self, folder: Path, sources: Mapping[str, str]) -> None:
        self._folder = folder
        self.sources: dict[str, str | None] = dict(sources)  # these stand in for modules by name
        self._packages: set[str] = set()
        self._modules: dict[str, Module] = {}
        self._order: list[Module] = []  # a module comes after those that it imports
        self._used: set[Definition] = set()
        self._mentions: dict[ast.expr, Definition] = {}

    def _unclear(self, problem: str) -> None:
        """The code hides what it uses. Unless this raises, all that it may use is kept."""

    def _on_use(self, module: Module, name: str) -> None:
        """Called once for a name, before whatever gives it its value is kept."""

    def _on_import(self, module: Module, node: Import, name: str | None) -> bool:
        """A top-level import is needed, for `name` or as a whole. True keeps it in its place."""
        return True

    def _is_followed(self, name: str) -> bool:
        return top(name) in OURS or self._source(name) is not None

    def _source(self, name: str) -> str | None:
        if name not in self.sources:
            self.sources[name] = self._read(name)
        return self.sources[name]

    def _read(self, name: str) -> str | None:
        if top(name) in OURS:
            spec = importlib.util.find_spec(top(name))  # of a submodule, this would run its package
            assert spec
            assert spec.origin
            stem = Path(spec.origin).parent.joinpath(*name.split(".")[1:])
        else:
            stem = self._folder.joinpath(*name.split("."))
        if (stem / "__init__.py").is_file():
            self._packages.add(name)
            return importlib.util.decode_source((stem / "__init__.py").read_bytes())
        if stem.with_suffix(".py").is_file():
            return importlib.util.decode_source(stem.with_suffix(".py").read_bytes())
        return None

    def _module(self, name: str) -> Module:
        if name in self._modules:
            return self._modules[name]
        source = self._source(name)
        if source is None:
            self._unclear(f"it imports {name}, which does not exist")
        tree = ast.parse(source or "", name)
        body = tree.body[1:] if ast.get_docstring(tree) else tree.body
        module = self._modules[name] = Module(name, source or "", body)
        for statement in module.body:
            for node in ast.walk(statement):
                if isinstance(node, Import):
                    self._link(module, node)
            for bound in dict.fromkeys(bound_names(statement)):
                module.bindings.setdefault(bound, []).append(statement)
        self._order.append(module)
        return module

    def _link(self, module: Module, node: Import) -> None:
        """Note what an import of followed code binds, and take those names out of the statement."""
        origin = self._origin(module, node) if isinstance(node, ast.ImportFrom) else ""
        foreign, text = [], ast.unparse(node)
        for alias in node.names:
            home = origin or alias.name
            target = f"{origin}.{alias.name}" if origin else home
            if not (self._is_followed(home) or self._is_followed(target)):
                foreign.append(alias)
                continue
            if alias.name == "*":
                self._unclear(f"`{text}` hides what it uses: import each name")
                links = {name: f"{home}.{name}" for name in _star_names(self._module(home))}
            else:
                self._module(target if self._source(target) is not None else home)
                links = {alias.asname or top(alias.name): target if origin or alias.asname else top(home)}
            module.links |= links
            module.followed.add(node)
        node.names = foreign

    def _origin(self, module: Module, node: ast.ImportFrom) -> str:
        if not node.level:
            return str(node.module)
        self._unclear(f"`{ast.unparse(node)}` is relative: import by the module's full name")
        parts = module.name.split(".") + (["__init__"] if module.name in self._packages else [])
        return ".".join(filter(None, [*parts[: -node.level], node.module])) or module.name

    def _use(self, module: Module, name: str) -> Definition:
        """Keep whatever gives `name` its value in `module`."""
        if name in module.links:
            return self._follow(module.links[name].split("."))[0]
        definition = Definition(module, name)
        if definition in self._used:
            return definition
        self._used.add(definition)
        if name not in module.bindings:
            self._unclear(f"it uses {module.name}.{name}, which does not exist")
            return self._whole(module)
        self._on_use(module, name)
        for node in module.bindings[name]:
            self._keep(module, node, name)
        for node in module.body:
            if not isinstance(node, Import) and not any(bound_names(node)):
                self._keep(module, node)
        return definition

    def _follow(self, path: list[str]) -> tuple[Definition, int]:
        """What the first part of a dotted path that is no module means, and that part's index."""
        for index in range(1, len(path)):
            if self._source(".".join(path[: index + 1])) is None:
                return self._use(self._module(".".join(path[:index])), path[index]), index
        self._unclear(f"it uses the module {'.'.join(path)} as a value: import the names that it needs")
        return self._whole(self._module(".".join(path))), len(path) - 1

    def _whole(self, module: Module) -> Definition:
        definition = Definition(module, None)
        if definition not in self._used:
            self._used.add(definition)
            for node in module.body:
                self._keep(module, node)
        return definition

    def _keep(self, module: Module, node: ast.stmt, name: str | None = None) -> None:
        if (isinstance(node, Import) and not self._on_import(module, node, name)) or node in module.kept:
            return
        module.kept.append(node)
        for chain in global_names(node):
            first = chain[0].id
            if first in module.links:
                start = module.links[first].split(".")
                definition, index = self._follow(start + [part.attr for part in chain[1:]])
                self._mentions[chain[max(0, index + 1 - len(start))]] = definition
            elif first in module.bindings:
                self._mentions[chain[0]] = self._use(module, first)


def top(dotted: str) -> str:
    return dotted.partition(".")[0]


def imported_name(node: Import, name: str) -> str:
    """The dotted name of what `node` binds to `name`."""
    alias = next(alias for alias in node.names if name == (alias.asname or top(alias.name)))
    if isinstance(node, ast.ImportFrom):
        return f"{node.module}.{alias.name}"
    return alias.name if alias.asname else name


def _star_names(module: Module) -> list[str]:
    names = [*module.bindings, *module.links]
    match module.bindings.get("__all__"):
        case None:
            return [name for name in names if not name.startswith("_")]
        case [ast.Assign(value=ast.List(listed))] if all(isinstance(each, ast.Constant) for each in listed):
            return [str(ast.literal_eval(each)) for each in listed]
    return names
