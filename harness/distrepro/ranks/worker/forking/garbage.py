"""Imports make many objects and little garbage, so it is looked for less often."""

import gc

_RARE_THRESHOLD = 500_003  # twice what torch's import makes; odd, so that a user's is not taken for it
_usual_threshold = 0


def collect_rarely() -> None:
    global _usual_threshold
    if 0 < gc.get_threshold()[0] < _RARE_THRESHOLD:  # 0 has turned the collector off
        _usual_threshold = gc.get_threshold()[0]
        gc.set_threshold(_RARE_THRESHOLD)


def collect_as_usual() -> None:
    """A threshold that an import has set meanwhile stays."""
    if _usual_threshold and gc.get_threshold()[0] == _RARE_THRESHOLD:
        gc.set_threshold(_usual_threshold)
