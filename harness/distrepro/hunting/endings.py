"""Each way in which a search, or the work on one failure, can end. A value is what the user is told."""

from enum import Enum


class SearchEnd(Enum):
    EXAMPLES_DONE = "it ran the examples that were asked for"
    TIME_UP = "its time was up"
    OVERTIME_UP = "examples were still running long after its time was up, as on a very busy machine"
    INTERRUPTED = "it was interrupted"
    COULD_NOT_GO_ON = "it could not go on"


class TriageEnd(Enum):
    COMPLETE = "it was confirmed, shrunk and held against the cases"
    UNSTEADY = "it does not fail every time"
    SHRANK_TO_SLOW = "it could not be shrunk, since examples ran slowly"
    CUT_OFF_SHRINKING = "the hunt ended before this was shrunk and explained"
    CUT_OFF_CONFIRMING = "the hunt ended before this was confirmed"
    DID_NOT_RECUR = "it was not seen to fail again"  # the only one that gives no candidate

    @property
    def is_shrunk(self) -> bool:
        return self in (TriageEnd.COMPLETE, TriageEnd.UNSTEADY)
