"""The script to vet, and the libraries that it is sure to import."""

import ast
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from distrepro.errors import UserError
from distrepro.files import MAX_TEXT_BYTES, read_bounded
from distrepro.vetting.on_ranks.callers import LIBRARIES

_MOST_FILES = 50


@dataclass(frozen=True)
class Script:
    target: str  # a path, or a module's name
    is_module: bool
    arguments: Sequence[str]
    accelerate_file: str | None = None
    starts_own_ranks: bool = False  # a run shows it

    def __post_init__(self) -> None:
        if self.is_module and not all(part.isidentifier() for part in self.target.split(".")):
            raise UserError(f"{self.target} is not a module's name")
        if not self.is_module and not os.path.isfile(self.target):
            raise UserError(f"there is no script at {self.target}")

    @property
    def folder(self) -> str:
        """The one that Python puts in front of `sys.path`."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))

    def libraries(self) -> list[str]:
        """Those that can be imported before it starts: it imports them, and has set no variable by then."""
        found: dict[str, None] = {}
        seen: set[Path] = set()

        def visit(path: Path | None) -> bool:
            if not path or path in seen or len(seen) > _MOST_FILES:
                return True
            seen.add(path)
            for statement in _statements(path):
                if _prepares_imports(statement):
                    return False
                for name in _imported(statement):
                    if own := self._own_file(name):
                        if not visit(own):
                            return False
                    elif (root := re.split("[.:]", name)[0]) in LIBRARIES and not self._own_file(root):
                        found[name] = None
            return True

        visit(self._file())
        return list(found)

    def mentions_spawn(self) -> bool:
        file = self._file()
        return bool(file and re.search(rb"\b(spawn|Process)\(", read_bounded(file, MAX_TEXT_BYTES)))

    def _file(self) -> Path | None:
        return self._own_file(self.target) if self.is_module else Path(self.target)

    def _own_file(self, module: str) -> Path | None:
        stem = Path(self.folder, *re.split("[.:]", module))
        return next(filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py")), None)


def _statements(path: Path) -> list[ast.stmt]:
    try:
        return ast.parse(read_bounded(path, MAX_TEXT_BYTES)).body
    except (SyntaxError, ValueError, RecursionError):  # its own Python will say what is wrong
        return []


def _prepares_imports(statement: ast.stmt) -> bool:
    is_definition = isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
    return not is_definition and bool(re.search(r"environ|dotenv|sys\.path", ast.unparse(statement)))


def _imported(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import):
        yield from (each.name for each in statement.names)
    elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        yield statement.module
        yield from (f"{statement.module}:{each.name}" for each in statement.names)
