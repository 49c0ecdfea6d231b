"""What the plugin's two sides say to each other."""

from collections.abc import Sequence
from typing import Any

from distrepro._pytest.addresses import Address
from distrepro._pytest.dependencies import Outcomes
from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.channel import Message
from distrepro.ranks.worker.messages import Done, Note, Task

__builtins__ = unmocked.BUILTINS


class Settings(Message):  # how the user's pytest was started
    arguments: Sequence[str]
    plugins: Sequence[str]
    sys_path: Sequence[str]
    xdist_worker: dict[str, Any] | None
    coverage: dict[str, Any] | None
    files: Sequence[str] = ()  # collect only these


class RunTest(Task):
    address: Address
    next_address: Address | None  # the test that these ranks will run next
    location: Sequence[Any]
    seed: int
    randomly_seed: object
    earlier_outcomes: Outcomes
    gpus_hidden: bool  # the supervisor saw some as it collected, and these ranks do not


class TearDown(Task): ...


class TypedLine(Message):  # the answer to `WantsLine`
    text: str


class WantsLine(Note): ...


class Reported(Note):
    report: dict[str, Any]


class ExpectsToFail(Note):  # an xfail marker applies on this rank
    reason: str
    in_any_way: bool  # it has no `raises`


class Warned(Note):
    text: str
    module: str
    category: str
    file: str
    line: int


class Quit(Note):
    summary: str
    reason: str
    returncode: int | None


class TestDone(Done):
    imported: Sequence[str] = ()  # for the zygote to import from now on
    has_group: bool = False
