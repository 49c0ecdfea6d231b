"""`SamplerWrapper` saves its epoch, and on a restore passes it to a sampler that has no state of its own. A
sampler with a state only gets that state back. `StatefulDistributedSampler` saves how far it has come and not
its epoch, so it goes on from the right position in the order of epoch 0.
"""

from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler

from distrepro.cases import Case

CASE = Case(
    id="torchdata-1513",
    package="torchdata",
    title="A wrapped StatefulDistributedSampler resumes a later epoch in the first epoch's order",
    link="https://github.com/meta-pytorch/data/issues/1513",
    kind="silent",
    when="A SamplerWrapper around a shuffling StatefulDistributedSampler is restored during a later epoch.",
    harm="In the resumed epoch some samples are trained on twice and others never.",
    symptom=r"resumed in epoch 1, it ends on \[[\d, ]+\] as epoch 0 did",
    component=["torchdata.nodes:SamplerWrapper"],
    workaround="Wrap torch's own DistributedSampler, which the wrapper restores by itself.",
    features=["stateful-loader", "resume"],
    signs=["SamplerWrapper"],
    at_fault="torchdata.nodes.adapters:SamplerWrapper.reset",
)

SAMPLES, SEED, DONE = range(48), 3, 4


def rest_of(epoch: int) -> list[int]:
    """By torch's sampler alone."""
    sampler = DistributedSampler(SAMPLES, seed=SEED)
    sampler.set_epoch(epoch)
    return list(sampler)[DONE:]


def check_resumes_in(epoch: int, wrapper_type: Any, sampler_type: Any) -> None:
    first, second = (wrapper_type(sampler_type(SAMPLES, seed=SEED)) for _ in range(2))
    first.reset()
    for _ in range(epoch):
        list(first)
        first.reset()
    list(islice(first, DONE))
    second.reset(first.state_dict())
    unbroken, resumed, expected = list(first), list(second), rest_of(epoch)
    assert unbroken == expected, f"without a restart the epoch ends on {unbroken}, not {expected}"
    assert epoch == 0 or resumed != rest_of(0), (
        f"resumed in epoch {epoch}, it ends on {resumed} as epoch 0 did"
    )
    assert resumed == expected, f"the resumed epoch ends on {resumed}, expected {expected}"


def stateful_sampler() -> Any:
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    return StatefulDistributedSampler


def control(component: Any) -> None:
    check_resumes_in(0, component, stateful_sampler())


def trigger(component: Any) -> None:
    check_resumes_in(1, component, stateful_sampler())


def workaround(component: Any) -> None:
    check_resumes_in(1, component, DistributedSampler)
