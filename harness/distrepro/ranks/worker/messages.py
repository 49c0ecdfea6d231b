"""What the supervisor, the zygotes and the ranks say to each other. A program may add subclasses."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.channel import Message
from distrepro.world_config import RankConfig

__builtins__ = unmocked.BUILTINS


class Start(Message):  # to a fresh interpreter; the program's settings follow
    module: str
    paths: Sequence[str]
    config: RankConfig | None  # None for a zygote


class Ask(Message):  # to a zygote, as are `Fork`, `Spawn` and `Nest`
    preload: Sequence[str] = ()
    shadowed_by: Sequence[str] = ()  # folders that might go in front of sys.path
    question: Message | None = None  # for its program


class Answer(Message):
    unsafe: str | None  # why it should not fork
    readers: Mapping[str, str]  # those of a rank's variables that its imports have read, and who did
    shadowed: bool  # those folders have a module that it has imported
    reply: Any


class Fork(Message):
    fds: Sequence[int]  # the channel, the lifeline, stdout and stderr, and then a rank's own
    config: RankConfig


class Spawn(Message):
    fds: Sequence[int]
    packages: Mapping[str, str]
    environment: Mapping[str, str]


class Nest(Message):  # fork another zygote
    fds: Sequence[int]
    paths: Sequence[str]
    environment: Mapping[str, str | None]  # None unsets a variable


class Task(Message):  # to a rank, as is `Leave`; the program's subclass says what to do
    _: KW_ONLY
    folder: str = ""
    restarts: int = 0


class Leave(Message): ...


class Hello(Message):  # from a rank, as are all down to `Note`
    pid: int


class Started(Message): ...


class Importing(Message): ...


class Called(Message):  # a collective, before it starts
    text: str
    line: str
    handling: str = ""  # the exception during which it was called
    handled_at: Sequence[Any] = ()  # of the frame that has it: the file, the line that raised, the line now
    group: str = ""
    members: Sequence[int] = ()
    must_match: str = ""  # empty where the call is not compared
    reduction: str = ""  # must match too, where torch tells it
    is_transfer: bool = False  # a send or a receive; `members` are then its sender and its receiver
    is_meeting: bool = False  # it is not compared, but may block until all `members` have made it
    timeout: float = 0.0  # the seconds after which it gives up by itself; 0 where that is not known


class Unchecked(Message):  # from now on some calls cannot be compared
    reason: str
    calls: Literal["all", "partial", "transfers"]  # "partial": those that do not involve every rank


class Place(Message):  # only as part of `Raced`
    name: str  # of the operator
    line: str
    frames: Sequence[Sequence[Any]]


class Raced(Message):
    call: Place  # the asynchronous one
    use: Place | None = None  # None: the call was never waited for
    action: str = ""  # such as "wrote float32[4]"
    ordered_by: Place | None = None  # a later call in the same group, which would make it safe under NCCL


class Failed(Message):
    phase: str
    summary: str
    detail: str = ""
    line: str = ""
    callers: str = ""
    is_import_error: bool = False
    is_expected: bool = False  # by the task itself, as under an xfail marker


class Withdrew(Message):
    outcome: Literal["skipped", "xfailed"]
    reason: str


class TearingDown(Message): ...


class Debugging(Message):
    active: bool


class TimeLimit(Message):
    seconds: float


class Done(Message):
    outcome: Literal["passed", "failed", "restart"]
    needs_teardown: bool = False  # it has kept something for a later task


class Restarting(Done):
    world_size: int = 0  # of the ranks that are to take over


class Note(Message): ...  # for the supervisor's caller; only its subclasses are sent


class Exited(Message):  # from the zygote, about a process that it started
    code: int


class Output(Message):  # from a rank's handle, as is `Lost`
    stream: str
    data: bytes


class Lost(Message):
    cause: str
