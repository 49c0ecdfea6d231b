"""The arithmetic of bisecting: which commit to try next, given what is known. Runs nothing."""

import math
from collections.abc import Mapping, Sequence

_REACH = 24  # a commit that cannot be decided casts doubt on about this fraction (1/n) of the suspects


class Suspects:
    """Finds the first changed commit of a history whose last commit is known to be changed."""

    def __init__(self, history: Mapping[str, Sequence[str]]) -> None:
        """`history` gives each commit's parents, and has parents first."""
        self._commits = list(history)
        self._places = {commit: place for place, commit in enumerate(self._commits)}
        self._ancestors: list[int] = []  # as bit sets, each with the commit itself
        for place, parents in enumerate(history.values()):
            bits = 1 << place
            for parent in parents:
                bits |= self._ancestors[self._places[parent]] if parent in self._places else 0
            self._ancestors.append(bits)
        self._changed = len(self._commits) - 1
        self._suspects = self._ancestors[-1]
        self._undecided: set[int] = set()

    def remaining(self) -> list[str]:
        """The commits that may be the first changed one, oldest first."""
        return [self._commits[place] for place in self._suspect_places()]

    def next_commit(self) -> str | None:
        """The one expected to tell the most: near the middle, and away from undecided ones."""
        places = self._suspect_places()
        total = len(places)

        def worth(place: int) -> float:
            share = (self._ancestors[place] & self._suspects).bit_count() / total
            information = -share * math.log2(share) - (1 - share) * math.log2(1 - share)
            if not self._undecided:
                return information
            distance = min(abs(place - other) for other in self._undecided)
            return information * distance / (distance + total / _REACH)

        untried = [place for place in places if place != self._changed and place not in self._undecided]
        return self._commits[max(untried, key=worth)] if untried else None

    def learn(self, commit: str, changed: bool | None) -> None:
        """`changed` is None where the commit could not be decided."""
        place = self._places[commit]
        if changed is None:
            self._undecided.add(place)
        elif changed:
            self._changed = place
            self._suspects &= self._ancestors[place]
        else:
            self._suspects &= ~self._ancestors[place]

    def _suspect_places(self) -> list[int]:
        return [place for place, bit in enumerate(reversed(f"{self._suspects:b}")) if bit == "1"]
