"""Takes out of a module's text what a short script does not need, and leaves the rest as it was written."""

import ast
import re
from collections.abc import Mapping

from distrepro.cases.code.scopes import bound_names

# An assertion whose message a formatter has put in brackets, on a line of its own.
_WRAPPED_MESSAGE = re.compile(r'(?m)^( *assert [^#\n]*,) \(\n *(f?"[^\n]*")\n *\)$')
_OF_THE_CALLER = {"folder", "folders", "store", "place", "find_component", "join_group", "run_rank", "launch"}


def trimmed(source: str, keeps_docstrings: bool) -> str:
    """Without the annotations of plain functions, whose imports then go too. A decorator may read them."""
    source = _WRAPPED_MESSAGE.sub(r"\1 \2", source)
    lines = source.split("\n")
    changes: dict[int, str | None] = {}  # by line; None drops it
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.FunctionDef | ast.ClassDef):
            continue
        first, *rest = node.body
        if lines[first.lineno - 1][: first.col_offset].strip():  # its body is on the line of its `def`
            continue
        if isinstance(node, ast.FunctionDef) and not (
            node.decorator_list or getattr(node, "type_params", None)
        ):
            changes |= _without_annotations(node, lines)
        if not keeps_docstrings and rest and ast.get_docstring(node) and first.end_lineno != rest[0].lineno:
            end = first.end_lineno or first.lineno
            changes |= dict.fromkeys(range(first.lineno - 1, end + (not lines[end].strip())))
    return "\n".join(text for at, line in enumerate(lines) if (text := changes.get(at, line)) is not None)


def _without_annotations(node: ast.FunctionDef, lines: list[str]) -> dict[int, str | None]:
    first = node.body[0]
    end = min(part.lineno for part in (first, *getattr(first, "decorator_list", ()))) - 1
    while re.match(r"\s*(#|$)", lines[end - 1]):
        end -= 1
    for argument in (each for each in ast.walk(node.args) if isinstance(each, ast.arg)):
        argument.annotation = None
    changes: dict[int, str | None] = dict.fromkeys(range(node.lineno, end))
    changes[node.lineno - 1] = f"{' ' * node.col_offset}def {node.name}({ast.unparse(node.args)}):"
    for local in node.body:
        if isinstance(local, ast.AnnAssign) and local.value:
            annotation = f": {ast.unparse(local.annotation)} ="
            changes[local.lineno - 1] = lines[local.lineno - 1].replace(annotation, " =", 1)
    return changes


def call_in_place(source: str, function: str, arguments: Mapping[str, str]) -> tuple[str, list[str]]:
    """A call of the module's `function`, and the module's names that it uses.

    Where the function only calls another, the call is of that one.
    """
    tree = ast.parse(source)
    match next(node for node in reversed(tree.body) if getattr(node, "name", "") == function):
        case ast.FunctionDef(body=[ast.Expr(ast.Call() as call)], decorator_list=[]) if not any(
            isinstance(part, ast.Lambda | ast.comprehension | ast.NamedExpr) for part in ast.walk(call)
        ):
            names = [part for part in ast.walk(call) if isinstance(part, ast.Name)]
            bound = {name for node in tree.body for name in bound_names(node)} - arguments.keys()
            used = [name.id for name in names if name.id in bound]
            if _OF_THE_CALLER.isdisjoint(used):
                for name in names:
                    name.id = arguments.get(name.id, name.id)
                return ast.unparse(call), [name for name in used if name not in ("torch", "jax")]
    return f"{function}({', '.join(f'{name}={value}' for name, value in arguments.items())})", [function]
