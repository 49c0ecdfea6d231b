"""Names a test so that another process finds it, even where its parameters' ids differ there."""

import functools
import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Generator

import pytest

from distrepro.errors import UserError
from distrepro.ranks.worker.channel import Message


class Address(Message):
    family: str
    name: str
    digest: str  # of the names in the family
    position: int | None
    count: int


class AddressBook:
    """A pytest plugin. A family is the tests that one function makes."""

    def __init__(self) -> None:
        self._families: dict[str, list[pytest.Item]] = {}
        self._digests: dict[str, str] = {}
        self._positions: dict[pytest.Item, int] = {}
        self._errors: list[str] = []

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Sees each report before any selection, such as that of -k or --lf."""
        report = yield
        if report.failed:
            self._errors.append(report.longreprtext)
        found: dict[str, list[pytest.Item]] = defaultdict(list)
        for node in report.result:
            if isinstance(node, pytest.Function):
                family = found[_family(node)]
                self._positions[node] = len(family)
                family.append(node)
        self._families |= found
        return report

    def address(self, item: pytest.Item) -> Address:
        family = _family(item)
        count = len(self._families.get(family, ()))
        return Address(family, item.name, self._digest(family), self._positions.get(item), count)

    def find(self, address: Address, gpus_hidden: bool) -> pytest.Item | None:
        """None for a test that is collected only beside a GPU, where this process has those hidden."""
        family = self._families.get(address.family, [])
        if gpus_hidden and len(family) < address.count and not self._errors:
            return next((item for item in family if item.name == address.name), None)
        if address.digest == self._digest(address.family) or address.position is None:
            # The same ids may come in another order, as from a set; mostly they do not.
            position = address.position or 0
            candidates = itertools.chain(family[position : position + 1], family)
            if found := next((item for item in candidates if item.name == address.name), None):
                return found
        elif len(family) == address.count:
            return family[address.position]
        raise UserError(
            f"the rank collected {len(family)} tests for {address.name}, not {address.count}. "
            "Tests must be collected alike in every process."
            + "".join(f"\n\n{text}" for text in self._errors)
        )

    def _digest(self, family: str) -> str:
        if family not in self._digests:
            names = sorted(item.name for item in self._families.get(family, ()))
            self._digests[family] = hashlib.sha256(repr(names).encode()).hexdigest()[:16]
        return self._digests[family]


class NeedsGpu(pytest.Item):
    """Runs in the place of a test that `find` lacks."""

    def runtest(self) -> None:
        pytest.skip("it is collected only where a GPU can be seen, and ranks on gloo see none")


def _family(item: pytest.Item) -> str:
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    # Not the node id, which repeats outside the root. Relative, as the checkout moves between machines.
    where = _relative((item.getparent(pytest.Module) or item).path, item.config.rootpath)
    return "::".join([where, *classes, getattr(item, "originalname", item.name)])


_relative = functools.cache(os.path.relpath)
