"""`torch.distributed.pipelining`, against the unsplit model in one process.

Both make the same calls: two steps, with evaluations around them. After each call, the outputs, the losses,
the buffers and the gradients must agree.
"""

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro.invariants.exchange import gather
from distrepro_hunts.pipeline.jobs import ONE_STAGE_EACH, V_SHAPED, Layout, Pipeline, Readings, Unsplit

OPTIONS = {
    "schedule": Option(
        *ONE_STAGE_EACH, "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", *V_SHAPED, chance=0.87
    ),
    "stages_per_rank": Option(2, 1, 3),
    "defer_pp_recv": Option(False, True, chance=0.15),
    # With a wrapper, four ranks are two replicas of a pipeline of two. Fewer are one replica.
    "ranks": Option(2, 3, 4, chance=0.5),
    "wrapper": Option(None, "ddp", "fsdp", chance=0.5),
    "gradient_as_bucket_view": Option(False, True),
    "shards_layers": Option(False, True, chance=0.5),
    "reshard_after_forward": Option(False, True),
    # By hand, with shapes that are found in a first pass or are given; or by `pipeline`, which traces.
    "split": Option("by_hand", "with_shapes", "traced", chance=0.25),
    # The batch. With extra rows, the first micro-batches are larger than the others.
    "micro_batches": Option(4, 1, 2, 3, 6, 8, chance=0.5),
    "rows": Option(2, 1, 3, chance=0.2),
    "extra_rows": Option(0, 1, chance=0.08),
    "input": Option("tokens", "floats"),
    "keyword": Option(None, "tensor", "number"),
    # What the stages hold.
    "norm": Option(None, "layer", "batch"),
    "frozen": Option(None, "first_stage", "second_stage", "last_stage", "first_layers"),
    "unused": Option(False, True, chance=0.15),
    "layer_use": Option("once", "twice", "tied"),
    "bare_stage": Option(False, True, chance=0.15),  # the second has no parameters
    "in_place": Option(False, True),
    "recompute": Option(None, "non_reentrant", "reentrant", chance=0.15),
    # What goes from one stage to the next, and what the last returns.
    "boundary": Option(
        "tensor", "transposed", "view", "two", "unused", "passed_on", "same_twice", "mask", "detached"
    ),
    "output": Option("tensor", "tuple"),
    "return_outputs": Option(True, False, chance=0.15),
    # A mean goes with scale_grads, and a sum without.
    "reduction": Option("mean", "sum"),
    "loss_kwargs": Option(False, True, chance=0.15),
    # The loop.
    "accumulation": Option(1, 2, chance=0.2),  # calls of `step` for one update
    "set_to_none": Option(True, False),
    "evaluate": Option(None, "between_steps", "from_the_start"),
    "evaluate_by": Option("eval", "schedule_without_loss"),
    "no_grad": Option(True, False),
}

REFUSALS = "|".join(
    [
        r"ValueError: (Number of microbatches|.* requires (the number of|at least as many) microbatches)",
        "PipeliningShapeError",
        r"step\(\) requires gradients to be enabled",
        "use_reentrant=True, torch.utils.checkpoint is incompatible",
    ]
)
PRELOAD = ["torch._dynamo"]

STEPS = 2
_ORDER = ["a buffer", "an output", "a loss", "a gradient"]  # a fault in one spreads to those after it


def run(example: Example) -> None:
    warnings.simplefilter("ignore")
    layout = Layout(example)
    unsplit = _calls(example, Unsplit(layout)) if example.rank == 0 else None
    for call, results, state in _calls(example, Pipeline(layout)):
        by_rank = gather(results | state)
        if unsplit:  # at once, since a later call may crash
            for replica, expected in enumerate(map(operator.or_, *next(unsplit)[1:])):
                ranks = range(replica * layout.depth, (replica + 1) * layout.depth)
                _compare(
                    {key: each for rank in ranks for key, each in by_rank[rank].items()},
                    expected,
                    call,
                    layout,
                )
        torch.distributed.barrier()


def _calls(example: Example, job: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each call's name, its results, and the state after it."""
    evaluate, accumulation = example["evaluate"], example["accumulation"]
    for step in range(STEPS):
        if evaluate == "from_the_start" or (step and evaluate):
            yield f"the evaluation before step {step + 1}", job.evaluate(100 + step), job.state()
        for call in range(accumulation):
            yield f"step {step + 1}", job.train(step * accumulation + call), job.state()
        job.update()


def _compare(got: Readings, expected: Readings, call: str, layout: Layout) -> None:
    for what, name in sorted(expected, key=lambda key: _ORDER.index(key[0])):
        right, value = expected[what, name].double(), got.get((what, name))
        if value is None and layout.is_traced and what == "a gradient":
            continue  # tracing drops what is unused, and keeps one name of what is tied
        assert value is not None, Complaint(f"{what} is missing", f"{name}, in {call}")
        assert value.shape == right.shape, Complaint(f"{what} has a wrong shape", f"{name}, in {call}")
        error, size = (value - right).norm(), right.norm()
        assert error <= 1e-3 * size + 1e-5, Complaint(
            f"{what} is wrong", f"in {call}, {name} has norm {value.double().norm():.4g}, not {size:.4g}"
        )


def warm_up() -> None:
    torch.nn.functional.mse_loss(torch.nn.Linear(1, 1)(torch.ones(1)), torch.ones(1)).backward(torch.ones(()))


HUNT = Hunt(package="torch", options=OPTIONS, run=run, refusals=REFUSALS, preload=PRELOAD, warm_up=warm_up)
