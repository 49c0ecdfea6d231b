"""Watches a script from inside a rank, and sends small notes. No observer adds a collective or judges.

Importing this imports torch.
"""

from collections.abc import Callable

from distrepro.vetting.observers import imports, records
from distrepro.vetting.observers.backward import BackwardPasses
from distrepro.vetting.observers.forward import ForwardPasses
from distrepro.vetting.observers.loaders import Loaders
from distrepro.vetting.observers.schedules import Schedules
from distrepro.vetting.observers.steps import Steps
from distrepro.vetting.observers.wrappers import Wrappers
from distrepro.vetting.on_ranks.state import RankState


def install(state: RankState, seed: Callable[[int], None]) -> None:
    loaders = Loaders(state)
    ForwardPasses(state, loaders, seed)
    Steps(state, BackwardPasses(state, loaders.see_backward), Wrappers(state), Schedules(state))
    records.install(state)
    imports.install(state)
