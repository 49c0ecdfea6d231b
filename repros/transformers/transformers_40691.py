"""On a resume, `Trainer` tells the loader its epoch and then replaces it with one from `skip_first_batches`.
The new loader starts at epoch 0, and shuffles as the first epoch did. Later releases of accelerate pass the
epoch on themselves, so the bug needs an old release of both packages.
"""

from pathlib import Path

import torch
import transformers

from distrepro.cases import Case
from distrepro_repros.transformers._trainer import Recorder, arguments

CASE = Case(
    id="transformers-40691",
    package="transformers",
    title="A run that resumes inside a later epoch gets the first epoch's order",
    link="https://github.com/huggingface/transformers/pull/40691",
    kind="silent",
    when="resume_from_checkpoint goes on in the middle of an epoch after the first, with accelerate older "
    "than 1.15.",
    harm="That epoch repeats some rows and leaves others out.",
    symptom=r"the resumed epoch has the first epoch's rows",
    requires=["accelerate"],
    only_with=["accelerate<1.15"],
    features=["trainer", "resume"],
    at_fault="transformers.trainer:Trainer._inner_training_loop",
)

BATCHES = 6  # in an epoch, on each rank


def check(folder: Path, device: torch.device, saved_step: int) -> None:
    rows = [{"x": index} for index in range(BATCHES * torch.distributed.get_world_size())]

    def rows_seen(checkpoint: str | None, save_strategy: str) -> list[float]:
        model = Recorder()
        run = arguments(
            folder, device, num_train_epochs=2, save_strategy=save_strategy, save_steps=saved_step
        )
        transformers.Trainer(model, run, train_dataset=rows).train(resume_from_checkpoint=checkpoint)
        torch.distributed.barrier()
        return model.rows_seen

    unbroken = rows_seen(None, "steps")
    expected, of_first_epoch = unbroken[saved_step:], unbroken[saved_step % BATCHES : BATCHES]
    assert expected != of_first_epoch, f"the unbroken run does not shuffle anew: {unbroken}"
    got = rows_seen(str(folder / f"checkpoint-{saved_step}"), "no")
    assert got != of_first_epoch, f"the resumed epoch has the first epoch's rows {got}, expected {expected}"
    assert got == expected, f"the resumed run saw {got}, expected {expected}"


def control(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, saved_step=2)


def trigger(shared_tmp_path: Path, rank_device: torch.device) -> None:
    check(shared_tmp_path, rank_device, saved_step=BATCHES + 2)
