"""Syntax trees without what cannot change behaviour, in a form that is the same on every Python."""

import ast
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from distrepro.cases.code.effects import Function, is_plain, last_names

_NO_BEHAVIOUR = ("ctx", "kind", "type_comment", "simple")
_NOT_A_FIELD = ("ClassVar", "InitVar", "KW_ONLY")


def without_prose(tree: ast.Module) -> list[ast.stmt]:
    """Drops docstrings, and annotations that nothing can read."""
    for node in list(ast.walk(tree)):
        if isinstance(node, Function) and is_plain(node):
            node.returns = None
            for argument in ast.iter_child_nodes(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list):
                setattr(node, name, [kept for statement in block for kept in _what_runs(statement, node)])
    return tree.body


def _what_runs(node: ast.stmt, parent: ast.AST) -> Iterator[ast.stmt]:
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()):
            pass
        case ast.If() if last_names([node.test]) == ["TYPE_CHECKING"]:
            yield from (kept for statement in node.orelse for kept in _what_runs(statement, parent))
        case ast.AnnAssign() if isinstance(parent, ast.ClassDef) and _has_fields(parent):
            if is_plain(parent):  # it matters only whether this is a field
                text = ast.unparse(node.annotation)
                node.annotation = ast.Constant(" ".join(word for word in _NOT_A_FIELD if word in text))
            yield node
        case ast.AnnAssign(target, _, value):
            if value:
                yield ast.copy_location(ast.Assign([target], value), node)
        case _:
            yield node


def _has_fields(node: ast.ClassDef) -> bool:
    makers = {*last_names([*node.decorator_list, *node.bases])} & {"dataclass", "NamedTuple", "TypedDict"}
    return bool(makers) or not is_plain(node)


def canonical(node: Any, stand_in: Callable[[ast.AST], object]) -> object:
    """Nested lists and dicts of text. `stand_in` gives a node's own form, or None for the usual one."""
    if isinstance(node, list):
        return [form for each in node if (form := canonical(each, stand_in)) != ()]
    if not isinstance(node, ast.AST):
        # `repr` follows the Unicode version, and refuses a long decimal number.
        return hex(node) if type(node) is int else ascii(node)
    if (form := stand_in(node)) is not None:
        return form
    if isinstance(node, ast.JoinedStr):
        return ["f-string", canonical(_pieces(node), stand_in)]
    # A later Python adds fields, which are empty in code that an earlier one can parse.
    fields = {name: value for name, value in ast.iter_fields(node) if value is not None and value != []}
    if isinstance(node, ast.FormattedValue):
        fields["format_spec"] = _pieces(node.format_spec)
    kept = {name: canonical(value, stand_in) for name, value in fields.items() if name not in _NO_BEHAVIOUR}
    return [type(node).__name__, kept]


def _pieces(text: ast.expr | None) -> list[object]:
    """Parsers differ in how they cut up the text between an f-string's values."""
    parts = text.values if isinstance(text, ast.JoinedStr) else [text] if text else []
    pieces: list[object] = []
    for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, ast.Constant)):
        run = list(group)
        pieces += filter(None, ["".join(vars(part)["value"] for part in run)] if is_text else run)
    return pieces
