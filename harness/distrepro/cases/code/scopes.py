"""Which of a module's names a statement binds, and which it uses."""

import ast
from collections.abc import Iterator
from typing import Any

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def bound_names(node: ast.AST) -> Iterator[str]:
    """The names that `node` binds in the scope where it stands."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.Name(ctx=ast.Store()):
            yield node.id
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case _ if not isinstance(node, ast.Lambda | _Comprehension):
            if isinstance(node, ast.ExceptHandler | ast.MatchAs) and node.name:
                yield node.name
            for child in ast.iter_child_nodes(node):
                yield from bound_names(child)


def global_names(node: ast.AST, hidden: frozenset[str] = frozenset()) -> Iterator[list[Any]]:
    """Each mention of a name that is not local, with the attributes taken of it: [a, a.b, a.b.c]."""
    if isinstance(node, ast.Name | ast.Attribute):
        chain: list[Any] = [node]
        while isinstance(chain[0], ast.Attribute):
            chain.insert(0, chain[0].value)
        if not isinstance(chain[0], ast.Name):
            yield from global_names(chain[0], hidden)
        elif chain[0].id not in hidden:
            yield chain
        return
    inner, local = _scope(node)
    for child in ast.iter_child_nodes(node):
        yield from global_names(child, hidden | local if child in inner else hidden)


def eager_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node`, and what is in it outside the bodies of its `def`s."""
    yield node
    later = node.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else []
    for child in ast.iter_child_nodes(node):
        if child not in later:
            yield from eager_nodes(child)


def local_names(node: ast.AST) -> set[str]:
    """The names that are local to any function or comprehension within `node`."""
    return {name for part in ast.walk(node) for name in _scope(part)[1]}


def _scope(node: ast.AST) -> tuple[list[ast.AST], set[str]]:
    """The children of `node` that have a scope of their own, and the names that are local to it."""
    if isinstance(node, _Comprehension):
        targets = {name for loop in node.generators for name in bound_names(loop.target)}
        return list(ast.iter_child_nodes(node)), targets
    if not isinstance(node, _Function):
        return [], set()
    body: list[ast.AST] = [*node.body] if isinstance(node.body, list) else [node.body]
    parameters = {part.arg for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)}
    shared = {name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names}
    return body, parameters | {name for part in body for name in bound_names(part)} - shared
