"""How one run of a script differs from the real job."""

from collections.abc import Sequence

from distrepro.ranks.worker.channel import Message


class Plan(Message):
    """The first run has the defaults. A limit of 0 is none."""

    ranks: int
    steps: int = 24  # of the optimizer, after which the ranks stop
    epoch_steps: int = 4  # after which an epoch is cut; after the third epoch, it is one
    eval_batches: int = 12  # after which a pass that does not train is cut
    seconds: float = 0  # a shorter limit than the user's
    reads_data: bool = True  # whether it tells what the datasets hold
    tries_set_epoch: bool = False  # which may disturb the script, since a dataset may share its epoch
    most_workers: int = 2  # of a loader; two are enough to repeat each other
    # Outputs to spoil. Each is a rank, its forward pass, its batch, and the rows; no rows means all outputs.
    spoiled: Sequence[Sequence[int]] = ()
    makes_right: bool = False  # whether spoilt predictions become right, or wrong
    seeds_alike: bool = False  # each forward pass starts with the same random state on all ranks
    as_slurm_task: bool = False  # not at first, since libraries act otherwise under Slurm
    fixes: Sequence[str] = ()
    keeps_files: bool = False  # it starts with those that the run just before it has left
