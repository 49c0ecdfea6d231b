"""Lets a hunt use what only some releases have."""

import inspect
from collections.abc import Mapping
from typing import Any

from distrepro.cases import NotOffered


def offered(owner: Any, name: str) -> Any:
    """An attribute that some releases lack."""
    if not hasattr(owner, name):
        raise NotOffered(f"this release has no {name}")
    return getattr(owner, name)


def offered_keywords(function: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A keyword that is None is left out. The release must have all the others."""
    given = {name: value for name, value in keywords.items() if value is not None}
    if lacking := given.keys() - inspect.signature(function).parameters.keys():
        raise NotOffered(f"this release's {function.__name__} has no {min(lacking)}")
    return given


def call_if_offered(function: Any, *arguments: Any, **keywords: Any) -> Any:
    return function(*arguments, **offered_keywords(function, keywords))
