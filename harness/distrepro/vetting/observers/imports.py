"""Notes the libraries that a script imports as it runs, so that later runs need not import them again."""

import os
import sys
from typing import Any

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.notes import Imported
from distrepro.vetting.on_ranks.callers import LIBRARIES, is_called_by_user
from distrepro.vetting.on_ranks.state import RankState


def install(state: RankState) -> None:
    earlier, paths = set(sys.modules), list(sys.path)
    until: list[list[str]] = []  # what is imported after the script sets a variable may depend on it

    def set_variable(setter: Any, environ: Any, name: Any, value: Any) -> None:
        if not until and is_called_by_user():
            until.append(list(sys.modules))
        setter(environ, name, value)

    def tell() -> None:
        names = [name for name in (until[0] if until else sys.modules) if name not in earlier]
        if state.rank == 0 and sys.path[: len(paths)] == paths:
            state.tell(Imported([name for name in names if name.partition(".")[0] in LIBRARIES]))

    wrap(type(os.environ), "__setitem__", set_variable)
    state.at_end.append(tell)
