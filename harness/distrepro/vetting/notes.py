"""What the observers tell the judges. A `line` is the user's own, as "file:number"; a hash is an integer."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from distrepro.ranks.worker.messages import Note

Sync = Literal["averaged", "no_sync", "bypassed", "unwrapped"]  # what DDP did for a parameter in a step
OBSERVER_FAILED = "distrepro raised this as it measured the script's values."


class Joined(Note):
    world_size: int


class StartsOwnRanks(Note):
    """A child of the script's process makes the group."""

    world_size: int


class LauncherEnded(Note):
    """The script that starts its own ranks has returned."""


class Changed(Note):
    """The run differs from the real job in a way that the user should hear of."""

    text: str


class Ended(Note):
    is_whole: bool  # the script came to its own end
    versions: Mapping[str, str]  # of the frameworks that it imported
    modules: Sequence[str]  # those of torch.distributed that it imported


class Imported(Note):
    """Modules of libraries that later runs can have imported beforehand."""

    names: Sequence[str]


class Collective(Note):
    name: str
    size: int  # in elements
    line: str
    is_before_backward: bool  # after a forward pass that trains
    is_wrappers: bool  # DDP, FSDP or ZeRO made it
    is_trainers: bool  # transformers' `Trainer` made it


class Forward(Note):
    number: int
    line: str
    trains: bool
    inputs: int | None  # None where they hold no tensor
    rows: Sequence[int]  # of the main input
    during: int | None  # the pass that feeds it


class PassStarted(Note):
    """A pass is one iteration over a loader: an epoch, or an evaluation."""

    number: int
    line: str  # where the loader was made
    sampler_line: str
    dataset: int
    batches: int | None  # by the loader's length
    workers: int


class Batch(Note):
    number: int
    during: int
    content: int


class PassTrains(Note):
    number: int


class PassEnded(Note):
    number: int
    how: Literal["exhausted", "cut", "left"]
    indices: Sequence[Sequence[int]] | None  # by batch, for the whole epoch; None where they were not read


class Dataset(Note):
    number: int
    size: int | None  # None for a stream, unless it was read to its end
    rows: Sequence[int]  # the first ones; of a stream, those that this rank's loader gives
    is_stream: bool
    batches: int | None = None  # of a stream that was read to its end
    has_set_epoch: bool = False
    follows_epoch: bool = False  # `set_epoch` changes the loader's order, where the plan tries it
    problem: str = ""  # why it could not be read


class Weights(Note):
    """An optimizer's parameters before a step, and when the run ends."""

    optimizer: int
    replicated: Sequence[int | None]  # a hash of each; None for a shard
    whole: int  # of all that this rank holds
    moved: Sequence[float]  # the norm and the sum of a sample's change since the first step


class Trained(Note):
    """Sent before an optimizer's first step."""

    optimizer: int
    line: str
    name: str
    parameters: Sequence[str]


class Clipped(Note):
    line: str
    gradients: int | None  # None where they are sharded
    loss_scale: float  # that a GradScaler has put on them
    limit: float


class Term(NamedTuple):
    """One term of one backward pass's loss."""

    backward_line: str
    number: int  # among that pass's terms
    line: str
    function: str  # torch's; empty for a loss that is written by hand
    is_mean: bool
    size: int
    counted: int  # those of its elements that are not masked
    weight: float  # the loss's derivative by it
    lowest: float  # the least such derivative on the way down to it
    target: int | None = None  # a hash, where torch's function computes the loss
    divisor: float = 0  # the constant that it is divided by first, if any
    reached: int = 0  # a hash of which parameters the backward pass reached


class Step(Note):
    optimizer: int
    line: str
    rate: float
    has_state: bool
    sync: Sequence[Sync]
    sync_lines: Mapping[str, str]
    terms: Sequence[Sequence[Any]]  # of the losses since the last step; each has the fields of a `Term`
    local_sum: float  # of the gradients that this rank's backward passes made
    local_norm: float
    synced: Sequence[
        Sequence[float]
    ]  # of each gradient before clipping: a hash, its sum, and if it is a shard
    factor: float | None  # synced over local, where a framework hides the synced gradients
    applied: int | None  # a hash of the gradients that the optimizer gets; None where they are sharded
    is_model_parallel: bool
    schedules: Sequence[float]  # where each has got to


class Schedule(Note):
    line: str
    name: str
    horizon: int | None  # the step at which it ends


class Saved(Note):
    path: str
    line: str
    has_optimizer: bool


class Loaded(Note):
    line: str


class Tracked(Note):
    """Values that went to a tracker, and not to the terminal."""

    text: str
