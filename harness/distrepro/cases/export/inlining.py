"""Joins a few modules into one script, with only those definitions of ours that they use."""

import ast
import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from distrepro.cases.export.scopes import bound_names, eager_names, global_names, local_names
from distrepro.errors import UserError

_LIBRARY = "distrepro"
_OURS = (_LIBRARY, "distrepro_repros", "distrepro_fixes")
_Import = ast.Import | ast.ImportFrom


@dataclass(eq=False)
class _Module:
    name: str
    lines: list[bytes]  # as bytes, since that is what the parser's columns count
    body: list[ast.stmt]
    links: dict[str, str] = field(default_factory=dict)  # a name -> the dotted name of ours that it imports
    names: dict[str, str] = field(default_factory=dict)  # a name in use -> what the script calls it
    kept: list[ast.stmt] = field(default_factory=list)
    edits: list[tuple[ast.stmt | ast.expr, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Parts:
    standard_imports: list[str]
    other_imports: list[str]
    code: str


class Inliner:
    """`sources` stand in for modules by name; `folder` may hold helper modules that are inlined too."""

    def __init__(self, sources: Mapping[str, str], folder: Path) -> None:
        self._sources = dict(sources)
        self._folder = folder
        self._modules: dict[str, _Module] = {}
        self._order: list[_Module] = []  # a module comes after those that it imports
        self._meanings: dict[str, object] = {}  # a name in the script -> what holds it
        self._imports: dict[str, None] = {}

    def add_whole(self, name: str, source: str, *, unless_used: tuple[str, ...] = ()) -> None:
        """Keep all of a module, under its own names as far as they are free."""
        self._sources[name] = source
        module = self._module(name)
        wanted = [node for node in module.body if not any(name in unless_used for name in bound_names(node))]
        for node in wanted:
            for bound in bound_names(node):
                if bound not in module.links:
                    self._claim(module, bound)
        for node in wanted:
            self._keep(module, node)

    def add(self, name: str, source: str, entry: str) -> str:
        """Keep what `entry` needs of a module, and return the script's name for it."""
        self._sources[name] = source
        return self._use(self._module(name), entry)

    def replace(self, module: str, name: str, by: str) -> None:
        """Give whoever uses a module's `name` the definition with the dotted name `by`."""
        self._module(module).links[name] = by

    def uses(self, module: str, name: str) -> bool:
        return module in self._modules and name in self._modules[module].names

    def parts(self) -> Parts:
        standard = [line for line in self._imports if _top(line.split()[1]) in sys.stdlib_module_names]
        standard.sort(key=lambda line: ("__future__" not in line, line.startswith("from"), line))
        others = [line for line in self._imports if line not in standard]
        modules = list(self._order)
        if not any(_calls_on_import(module) for module in modules if _top(module.name) != _LIBRARY):
            modules.sort(key=lambda module: _top(module.name) == _LIBRARY)  # a reader wants the case first
        code = "\n\n\n".join(filter(None, map(_text, modules)))
        return Parts(_grouped(standard), _grouped(others), code)

    def _module(self, name: str) -> _Module:
        if name in self._modules:
            return self._modules[name]
        source = self._source(name)
        if source is None:
            raise UserError(f"it imports {name}, which does not exist")
        tree = ast.parse(source, name)
        body = tree.body[1:] if ast.get_docstring(tree) else tree.body
        module = self._modules[name] = _Module(name, source.encode().splitlines(keepends=True), body)
        for node in ast.walk(tree):
            if isinstance(node, _Import):
                self._link(module, node)
            elif isinstance(node, ast.Assign) and ast.unparse(node) == "__tracebackhide__ = True":
                module.edits.append((node, ""))
        self._order.append(module)
        return module

    def _source(self, name: str) -> str | None:
        if name in self._sources:
            return self._sources[name]
        if _top(name) in _OURS:
            try:
                spec = importlib.util.find_spec(name)
            except ImportError:
                return None
            if spec and not spec.origin:
                return ""
            paths = [Path(spec.origin)] if spec and spec.origin else []
        else:
            stem = self._folder.joinpath(*name.split("."))
            paths = [stem / "__init__.py", stem.with_suffix(".py")]
        return next((importlib.util.decode_source(p.read_bytes()) for p in paths if p.is_file()), None)

    def _is_inlined(self, name: str) -> bool:
        return _top(name) in _OURS or self._source(name) is not None

    def _link(self, module: _Module, node: _Import) -> None:
        """Note what an import of inlined code binds, and take it out of the text."""
        if isinstance(node, ast.ImportFrom) and node.level:
            raise UserError(f"`{ast.unparse(node)}` is relative: import by the module's full name")
        foreign = []
        for alias in node.names:
            home = alias.name if isinstance(node, ast.Import) else str(node.module)
            if not self._is_inlined(home):
                foreign.append(alias)
                continue
            if alias.name == "*":
                raise UserError(f"`{ast.unparse(node)}` hides what it uses: import each name")
            if isinstance(node, ast.ImportFrom):
                target = f"{home}.{alias.name}"
            else:
                target = home if alias.asname else _top(home)
            module.links[alias.asname or _top(alias.name)] = target
            self._module(target if self._source(target) is not None else home)
        if len(foreign) < len(node.names):
            module.edits.append((node, ast.unparse(ast.Import(foreign)) if foreign else "pass"))
            node.names = foreign

    def _use(self, module: _Module, name: str) -> str:
        """Keep whatever gives `name` its value in `module`, and return the script's name for it."""
        if name in module.links:
            return self._follow(module.links[name].split("."))[0]
        definitions = [node for node in module.body if name in bound_names(node)]
        if not definitions:
            raise UserError(f"it uses {module.name}.{name}, which does not exist")
        final = self._claim(module, name)
        for node in definitions:
            if isinstance(node, _Import) and _is_in_header(module, node):
                self._import(module, node, name)
            else:
                self._keep(module, node)
        for node in module.body:
            if _acts_on_import(node):
                self._keep(module, node)
        return final

    def _follow(self, path: list[str]) -> tuple[str, int]:
        """The script's name for the first part of a dotted path that is no module, and that part's index."""
        for index in range(1, len(path)):
            if self._source(".".join(path[: index + 1])) is None:
                return self._use(self._module(".".join(path[:index])), path[index]), index
        raise UserError(f"it uses the module {'.'.join(path)} as a value: import the names that it needs")

    def _claim(self, module: _Module, name: str) -> str:
        if name not in module.names:
            first = next(node for node in module.body if name in bound_names(node))
            meaning = _imported(first, name) if isinstance(first, _Import) else (module, name)
            final = name
            while self._meanings.setdefault(final, meaning) != meaning:
                final += "_"
            module.names[name] = final
        return module.names[name]

    def _import(self, module: _Module, node: _Import, name: str | None = None) -> None:
        for alias in node.names:
            bound = alias.asname or _top(alias.name)
            if name in (None, bound):
                final = module.names.get(bound, bound)
                start = "import" if isinstance(node, ast.Import) else f"from {node.module} import"
                if final != bound and not alias.asname and "." in alias.name:
                    raise UserError(f"it defines {bound}, which {module.name} imports: rename it")
                renamed = "" if final == bound and not alias.asname else f" as {final}"
                self._imports[f"{start} {alias.name}{renamed}"] = None

    def _keep(self, module: _Module, node: ast.stmt) -> None:
        if isinstance(node, _Import) and (_is_in_header(module, node) or not node.names):
            self._import(module, node)
            return
        if node in module.kept:
            return
        module.kept.append(node)
        for header in module.body:
            if isinstance(header, ast.ImportFrom) and header.module == "__future__":
                self._import(module, header)
        defined = {name for statement in module.body for name in bound_names(statement)}
        local = local_names(node)
        for chain in global_names(node):
            name = ast.unparse(chain[0])
            if name in module.links:
                start = module.links[name].split(".")
                final, index = self._follow(start + [part.attr for part in chain[1:]])
                mention = chain[max(0, index + 1 - len(start))]
            elif name in defined:
                mention, final = chain[0], self._use(module, name)
            else:
                continue
            if final != ast.unparse(
                mention
            ):  # `engine = helpers.engine()` must not become `engine = engine()`
                module.edits.append((mention, f"globals()[{final!r}]" if final in local else final))


def _top(dotted: str) -> str:
    return dotted.partition(".")[0]


def _imported(node: _Import, name: str) -> str:
    alias = next(alias for alias in node.names if name == (alias.asname or _top(alias.name)))
    if isinstance(node, ast.ImportFrom):
        return f"{node.module}.{alias.name}"
    return alias.name if alias.asname else name


def _is_in_header(module: _Module, node: ast.stmt) -> bool:
    """A later import stays in its place, since the code above it may prepare for it."""
    return all(isinstance(above, _Import) for above in module.body[: module.body.index(node)])


def _acts_on_import(node: ast.stmt) -> bool:
    return not isinstance(node, _Import) and not any(bound_names(node))


def _calls_on_import(module: _Module) -> bool:
    """Whether importing the module may need code that is inlined."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    inlined = {*module.links, *(node.name for node in module.kept if isinstance(node, definitions))}
    return any(name in inlined for node in module.kept for name in eager_names(node))


def _grouped(imports: list[str]) -> list[str]:
    """One `from` line a module."""
    lines: dict[str, list[str]] = {}
    for line in imports:
        start, _, name = line.partition(" import ")
        lines.setdefault(start, []).append(name)
    return [f"{start} import {', '.join(names)}" if any(names) else start for start, names in lines.items()]


def _text(module: _Module) -> str:
    """The kept statements as they were written, with their comments, under the script's names."""
    lines = list(module.lines)
    for node, text in sorted(
        module.edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True
    ):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        line = lines[first][: node.col_offset] + text.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = [line if line.strip() else b""] + [b""] * (last - first)
    text, written, was_block = "", 0, False
    for node in sorted(module.kept, key=lambda node: node.lineno):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            renamed = rb"\1 " + module.names.get(node.name, node.name).encode()
            lines[node.lineno - 1] = re.sub(
                rb"(def|class)\s+[^\s(:\[]+", renamed, lines[node.lineno - 1], count=1
            )
        start = min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) - 1
        while start > written and lines[start - 1].startswith(b"#"):
            start -= 1
        is_block = hasattr(node, "body")
        gap = "\n\n\n" if is_block or was_block else "\n" if start <= written else "\n\n"
        if piece := b"".join(lines[max(start, written) : node.end_lineno]).decode().rstrip():
            text += gap + piece
        written, was_block = node.end_lineno or written, is_block
    return text.lstrip("\n")
