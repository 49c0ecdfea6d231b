"""With `split_batches`, the length of a sharded batch sampler is that of the one it wraps. With
`even_batches=False` as well, a short last batch is not padded, and a rank whose slice of it is empty gets no
batch. Its length still counts one. Without `split_batches` the length is right on each rank.

accelerate's documentation does not mention this. Its maintainers closed a fix, pull request 4194, since they
do not see it as a real issue.
"""

import torch
from torch.utils.data import DataLoader

from distrepro.cases import Case
from distrepro_repros._accelerate import start_accelerator

CASE = Case(
    id="accelerate-4122",
    package="accelerate",
    title="len(loader) counts a split batch that the rank does not get",
    link="https://github.com/huggingface/accelerate/issues/4122",
    kind="silent",
    when="With split_batches and even_batches=False, the last batch is too short to reach every rank.",
    harm="On those ranks a mean over len(loader) is too small, and a test for the last step never holds.",
    symptom=r"len\(loader\) is 3, but only 2 batches came",
    workaround="Pass drop_last=True to the DataLoader, if the samples of the short batch can be spared.",
    settings={},
    features=["accelerate", "trainer", "unusual-calls"],
    signs=["even_batches"],
    at_fault="accelerate.data_loader:BatchSamplerShard.__len__",
    intended="https://github.com/huggingface/accelerate/pull/4194",
    no_patch="Upstream calls it intended, and a script may count on that length.",
)


def check(device: torch.device, *, split_batches: bool, drop_last: bool = False) -> None:
    accelerator = start_accelerator(device, split_batches=split_batches, even_batches=False)
    ranks = accelerator.num_processes
    samples = list(range(2 * ranks + 1))  # two whole steps, and a sample for rank 0 alone
    batch_size = ranks if split_batches else 1
    loader = accelerator.prepare(DataLoader(samples, batch_size=batch_size, drop_last=drop_last))
    came = sum(1 for _ in loader)
    expected = 3 if accelerator.is_main_process and not drop_last else 2
    assert came == expected, f"{came} batches came, expected {expected}"
    assert len(loader) == came, f"len(loader) is {len(loader)}, but only {came} batches came"


def control(rank_device: torch.device) -> None:
    check(rank_device, split_batches=False)


def trigger(rank_device: torch.device) -> None:
    check(rank_device, split_batches=True)


def workaround(rank_device: torch.device) -> None:
    check(rank_device, split_batches=True, drop_last=True)
