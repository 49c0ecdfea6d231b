"""A prepared loader makes itself the active one as its pass starts, and steps down in the pass's last line,
which is in no `finally`. After a `break` out of an evaluation loop, the evaluation loader therefore stays
active. `accumulate` asks that loader whether the epoch is over, and not the training loader around it.
"""

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator

CASE = Case(
    id="accelerate-4248",
    package="accelerate",
    title="After a break out of another loader, accumulate misses the end of the epoch",
    link="https://github.com/huggingface/accelerate/pull/4248",
    kind="silent",
    when="Under gradient accumulation, a loop over another prepared loader, such as an evaluation's, is "
    "left with break during an epoch.",
    harm="The epoch's last batches get no optimizer step: their gradients join the next epoch or are lost.",
    symptom=r"gradients were synchronized after batches \[2, 4\], expected \[2, 4, 5\]",
    component=["accelerate.data_loader:DataLoaderStateMixin.end"],
    variants={"dispatch_batches": [False, True]},
    workaround="Call `end()` on the loader whose loop you left.",
    found_by="accelerate",
    settings={},
    features=["accelerate", "accumulation"],
    signs=["accumulate"],
    at_fault="accelerate.data_loader:DataLoaderShard.__iter__",
)


def check(device: torch.device, dispatch_batches: bool, *, leaves_early: bool, ends: bool = False) -> None:
    accelerator = start_accelerator(device, dispatch_batches=dispatch_batches)
    accelerator.gradient_accumulation_steps = 2
    samples = list(range(5 * accelerator.num_processes))
    training, evaluation = accelerator.prepare(DataLoader(samples), DataLoader(samples))
    model, synchronized = torch.nn.Linear(1, 1), []
    for number, _ in enumerate(training, 1):
        with accelerator.accumulate(model):
            if accelerator.sync_gradients:
                synchronized.append(number)
        if number == 2:
            for _ in evaluation:
                if leaves_early:
                    break
            if ends:
                evaluation.end()
    expected = [2, 4, 5]  # every second batch, and the epoch's last
    assert synchronized == expected, (
        f"gradients were synchronized after batches {synchronized}, expected {expected}"
    )


def control(rank_device: torch.device, dispatch_batches: bool) -> None:
    check(rank_device, dispatch_batches, leaves_early=False)


def trigger(rank_device: torch.device, dispatch_batches: bool) -> None:
    check(rank_device, dispatch_batches, leaves_early=True)


def workaround(rank_device: torch.device, dispatch_batches: bool) -> None:
    check(rank_device, dispatch_batches, leaves_early=True, ends=True)
