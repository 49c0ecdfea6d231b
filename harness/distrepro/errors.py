"""The one error that users see without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Bad input or an unusable set-up. The message gives the cause and what to do."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, with a leading space; empty when none is near."""
    nearest = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
