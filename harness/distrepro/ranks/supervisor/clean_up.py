"""Tells an exception that a rank has dealt with from one that is on its way up, by the rank's source."""

import ast
import linecache

from distrepro.ranks.worker.messages import Called


def is_clean_up(call: Called) -> bool:
    """It was made in a `finally`, an `__exit__`, or an `except` that ends by raising. False when unsure."""
    if not call.handled_at:
        return bool(call.handling)  # the rank knows that its test has failed
    file, raised_at, now_at = call.handled_at
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError, RecursionError):
        return False
    blocks = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.TryStar | ast.With | ast.AsyncWith)
        if _holds(node, raised_at) and _holds(node, now_at)
    ]
    # Any `except` that is running, or that the exception has yet to pass, may end it.
    handlers = [
        handler
        for block in blocks
        for handler in getattr(block, "handlers", ())
        if _holds(handler, now_at) or any(_holds(statement, now_at) for statement in block.body)
    ]
    return bool(blocks) and all(isinstance(handler.body[-1], ast.Raise) for handler in handlers)


def _holds(node: ast.stmt | ast.ExceptHandler, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
