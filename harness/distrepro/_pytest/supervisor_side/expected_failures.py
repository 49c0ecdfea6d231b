"""An xfail marker, held against the test as a whole: one rank's failure, a death, a hang or a mismatch."""

from distrepro._pytest.messages import ExpectsToFail
from distrepro.ranks.supervisor.diagnosis import Cause
from distrepro.ranks.supervisor.supervision import Outcome


def expected_reason(outcome: Outcome) -> str | None:
    """The marker's reason, if it covers all that went wrong. Each rank has evaluated it for itself."""
    ranks = outcome.transcript.ranks
    markers = {rank.number: note for rank in ranks for note in rank.notes if isinstance(note, ExpectsToFail)}

    def is_covered(cause: Cause) -> bool:
        if cause.phase == "start":  # the test never ran
            return False
        if cause.rank is not None and (failure := ranks[cause.rank].failure):
            return failure.is_expected
        return any(marker.in_any_way for number, marker in markers.items() if cause.rank in (None, number))

    causes = outcome.causes
    if causes and causes[0].kind == "mismatch":
        causes = causes[:1]  # the rest follows from it
    if not (markers and causes and all(map(is_covered, causes))):
        return None
    return markers[min(markers)].reason
