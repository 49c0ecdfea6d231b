"""Joins a few modules into one script, with only those definitions of ours that they use."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from distrepro.cases.code.reach import Definition, Import, Module, Reach, imported_name, top
from distrepro.cases.code.scopes import bound_names, eager_nodes, local_names
from distrepro.cases.code.trimming import trimmed
from distrepro.cases.model import NotOffered
from distrepro.errors import UserError

_LIBRARY = "distrepro"
_Edit = tuple[ast.stmt | ast.expr, str]


@dataclass(frozen=True)
class Parts:
    standard_imports: list[str]
    other_imports: list[str]
    code: str


class Inliner(Reach):
    """`sources` stand in for modules by name; `folder` may hold helper modules that are inlined too."""

    def __init__(self, sources: Mapping[str, str], folder: Path) -> None:
        super().__init__(folder, sources)
        self._names: dict[Definition, str] = {}  # what the script calls each
        self._meanings: dict[str, object] = {}  # a name in the script -> what holds it
        self._imports: dict[str, None] = {}

    def add_reached(self, name: str, source: str, entries: Iterable[str]) -> None:
        """Keep what `entries` reach of a module, and what the module may do as it is imported."""
        self.sources[name] = trimmed(source, keeps_docstrings=True)
        module = self._module(name)
        for entry in entries:
            self._use(module, entry)
        mentioned = {each.id for each in ast.walk(ast.parse(source)) if isinstance(each, ast.Name)}
        for node in module.body:
            is_for_its_effect = isinstance(node, Import) and mentioned.isdisjoint(bound_names(node))
            if is_for_its_effect or getattr(node, "decorator_list", None):
                for bound in bound_names(node):
                    self._use(module, bound)

    def add(self, name: str, source: str, entry: str) -> str:
        """Keep what `entry` needs of a module, and return the script's name for it."""
        self.sources[name] = source
        return self._names[self._use(self._module(name), entry)]

    def replace(self, module: str, name: str, by: str) -> None:
        """Give whoever uses a module's `name` the definition with the dotted name `by`."""
        self._module(module).links[name] = by

    def uses(self, module: str, name: str) -> bool:
        return module in self._modules and Definition(self._modules[module], name) in self._names

    def parts(self) -> Parts:
        for module in filter(_has_annotations, self._order):
            for node in module.body:
                if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                    self._on_import(module, node, None)
        standard = [line for line in self._imports if top(line.split()[1]) in sys.stdlib_module_names]
        standard.sort(key=lambda line: ("__future__" not in line, line.startswith("from"), line))
        others = [line for line in self._imports if line not in standard]
        modules = list(self._order)
        if not any(_calls_on_import(module) for module in modules if top(module.name) != _LIBRARY):
            modules.sort(key=lambda module: top(module.name) == _LIBRARY)  # a reader wants the case first
        texts = [_text(module, list(self._edits(module)), self._names) for module in modules]
        return Parts(_grouped(standard), _grouped(others), "\n\n".join(filter(None, texts)))

    def _read(self, name: str) -> str | None:
        source = super()._read(name)
        return source and trimmed(source, keeps_docstrings=False)

    def _use(self, module: Module, name: str) -> Definition:
        if (module.name, name) != (NotOffered.__module__, NotOffered.__name__):
            return super()._use(module, name)
        self._names[definition := Definition(module, name)] = NotImplementedError.__name__
        return definition

    def _unclear(self, problem: str) -> None:
        raise UserError(problem)

    def _on_use(self, module: Module, name: str) -> None:
        if (definition := Definition(module, name)) not in self._names:
            first = module.bindings[name][0]
            meaning = imported_name(first, name) if isinstance(first, Import) else definition
            final = name
            while self._meanings.setdefault(final, meaning) != meaning:
                final += "_"
            self._names[definition] = final

    def _on_import(self, module: Module, node: Import, name: str | None) -> bool:
        if node.names and not _is_in_header(module, node):
            return True
        for alias in node.names:
            bound = alias.asname or top(alias.name)
            if name in (None, bound):
                final = self._names.get(Definition(module, bound), bound)
                start = "import" if isinstance(node, ast.Import) else f"from {node.module} import"
                if final != bound and not alias.asname and "." in alias.name:
                    raise UserError(f"it defines {bound}, which {module.name} imports: rename it")
                renamed = "" if final == bound and not alias.asname else f" as {final}"
                self._imports[f"{start} {alias.name}{renamed}"] = None
        return False

    def _edits(self, module: Module) -> Iterator[_Edit]:
        for statement in module.kept:
            local = local_names(statement)
            for node in ast.walk(statement):
                if isinstance(node, Import) and node in module.followed:
                    yield node, ast.unparse(node) if node.names else "pass"
                elif isinstance(node, ast.Assign) and ast.unparse(node) == "__tracebackhide__ = True":
                    yield node, ""
                elif isinstance(node, ast.expr) and node in self._mentions:
                    final = self._names[self._mentions[node]]
                    # `engine = helpers.engine()` must not become `engine = engine()`.
                    if final != ast.unparse(node):
                        yield node, f"globals()[{final!r}]" if final in local else final


def _has_annotations(module: Module) -> bool:
    parts = (part for node in module.kept for part in ast.walk(node))
    return any(getattr(part, "annotation", None) or getattr(part, "returns", None) for part in parts)


def _is_in_header(module: Module, node: ast.stmt) -> bool:
    """A later import stays in its place, since the code above it may prepare for it."""
    return all(isinstance(above, Import) for above in module.body[: module.body.index(node)])


def _calls_on_import(module: Module) -> bool:
    """Whether importing the module may need code that is inlined."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    inlined = {*module.links, *(node.name for node in module.kept if isinstance(node, definitions))}
    eager = [part for node in module.kept for part in eager_nodes(node)]
    return any(isinstance(part, ast.Name) and part.id in inlined for part in eager)


def _grouped(imports: list[str]) -> list[str]:
    """One `from` line a module."""
    lines: dict[str, list[str]] = {}
    for line in imports:
        start, _, name = line.partition(" import ")
        lines.setdefault(start, []).append(name)
    return [f"{start} import {', '.join(names)}" if any(names) else start for start, names in lines.items()]


def _text(module: Module, edits: list[_Edit], names: Mapping[Definition, str]) -> str:
    """The kept statements as they were written, with their comments, under the script's names."""
    lines = module.source.encode().splitlines(keepends=True)  # the parser's columns count bytes
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        line = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [line if line.strip() else b""] + [b""] * (last - first)
    text, written, was_block = "", 0, False
    for node in sorted(module.kept, key=lambda node: node.lineno):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            renamed = rb"\1 " + names.get(Definition(module, node.name), node.name).encode()
            lines[node.lineno - 1] = re.sub(
                rb"(def|class)\s+[^\s(:\[]+", renamed, lines[node.lineno - 1], count=1
            )
        start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while start > written and lines[start - 1].startswith(b"#"):
            start -= 1
        is_block = hasattr(node, "body")
        gap = "\n\n" if is_block or was_block else "\n"
        if piece := b"".join(lines[max(start, written) : node.end_lineno]).decode().rstrip():
            text += gap + piece
        written, was_block = node.end_lineno or written, is_block
    return text.lstrip("\n")
