"""pytest-dependency keeps the outcomes of earlier tests in its process. Fresh ranks have seen none."""

from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pytest

Outcomes = Mapping[str, Mapping[str, Mapping[str, str | None]]]  # by scope, test and phase


def record(item: pytest.Item, reports: Sequence[pytest.TestReport]) -> None:
    """In the supervisor, as the plugin's own hook does for an unmarked test."""
    marker = item.get_closest_marker("dependency")
    for _, manager in _managers(item):
        for report in reports if marker or item.config.getini("automark_dependency") else ():
            manager.addResult(item, marker and marker.kwargs.get("name"), report)


def known(item: pytest.Item) -> Outcomes:
    return {
        scope: {name: status.results for name, status in manager.results.items()}
        for scope, manager in _managers(item)
    }


def restore(item: pytest.Item, outcomes: Outcomes) -> None:
    """On a rank."""
    for scope, manager in _managers(item):
        for name, phases in outcomes.get(scope, {}).items():
            for when, outcome in phases.items():
                manager.addResult(item, name, SimpleNamespace(when=when, outcome=outcome))


def _managers(item: pytest.Item) -> Iterator[tuple[str, Any]]:
    if kind := getattr(item.config.pluginmanager.get_plugin("dependency"), "DependencyManager", None):
        for scope in kind.ScopeCls:
            if manager := kind.getManager(item, scope):
                yield scope, manager
