"""Which statements can matter to code that never mentions them. Whatever is not known to be idle can."""

import ast
from collections.abc import Iterable

from distrepro.cases.code.scopes import eager_nodes

Function = ast.FunctionDef | ast.AsyncFunctionDef

# By the last part of their names. These register nothing anywhere.
_IDLE_CALLS = {
    *("dict", "frozenset", "len", "list", "object", "range", "set", "sorted", "tuple"),
    *(
        "Counter",
        "Lock",
        "Path",
        "RLock",
        "WeakKeyDictionary",
        "WeakSet",
        "compile",
        "defaultdict",
        "getLogger",
    ),
    *("NewType", "ParamSpec", "TypeVar", "field", "namedtuple", "partial"),
    *("cache", "cached_property", "contextmanager", "dataclass", "lru_cache", "no_grad", "wraps"),
    *("abstractmethod", "classmethod", "overload", "property", "setter", "staticmethod"),
}
_IDLE_BASES = {
    *("ABC", "Enum", "Exception", "Generic", "NamedTuple", "Protocol", "TypedDict", "dict", "list", "object"),
    *("Dataset", "IterableDataset", "Module"),
}


def acts_on_import(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(
            isinstance(part, ast.Attribute | ast.Subscript) for each in targets for part in ast.walk(each)
        ):
            return True
    elif not (isinstance(node, Function | ast.ClassDef) and is_plain(node)):
        return True
    if isinstance(node, ast.ClassDef):
        return any(map(acts_on_import, node.body))
    calls = [part.func for part in eager_nodes(node) if isinstance(part, ast.Call)]
    return not _IDLE_CALLS.issuperset(last_names(calls))


def is_plain(node: Function | ast.ClassDef) -> bool:
    """No decorator, base or metaclass gets to see the definition, but those that are known to be idle."""
    if isinstance(node, ast.ClassDef) and (
        node.keywords or not _IDLE_BASES.issuperset(last_names(node.bases))
    ):
        return False
    return _IDLE_CALLS.issuperset(last_names(node.decorator_list))


def last_names(nodes: Iterable[ast.expr]) -> list[str]:
    """`cache` for each of `cache`, `functools.cache` and `functools.cache()`."""
    names = []
    for node in nodes:
        inner = (
            node.func
            if isinstance(node, ast.Call)
            else node.value
            if isinstance(node, ast.Subscript)
            else node
        )
        names.append(inner.attr if isinstance(inner, ast.Attribute) else getattr(inner, "id", ""))
    return names
