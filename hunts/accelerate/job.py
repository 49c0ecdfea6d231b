"""The `accelerate` hunt's training script, what its ranks see, and how it is stopped and resumed."""

import copy
import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as distributed

from distrepro.cases import NotOffered
from distrepro.hunting.example import Example
from distrepro.invariants.exchange import gather
from distrepro_hunts.accelerate.data import LoaderSpec, id_of, make_loader, samples_in
from distrepro_hunts.common.releases import call_if_offered, offered

_DECAY = 0.9


@dataclass
class Step:
    """What one rank saw of one batch."""

    samples: list[int]
    end_of_dataloader: bool
    gather_for_metrics: list[int] | None = None
    sync_gradients: bool | None = None
    weights: dict[str, list[Any]] | None = None


@dataclass
class Epoch:
    """A pass over a loader, by rank."""

    steps: list[list[Step]] = field(default_factory=list)
    lengths: list[int | None] = field(default_factory=list)

    @property
    def samples(self) -> list[int]:
        rounds = itertools.zip_longest(*self.steps)
        return [sample for steps in rounds for step in steps if step for sample in step.samples]

    @property
    def ids(self) -> list[int]:
        return [id_of(sample) for sample in self.samples]

    @property
    def unpadded(self) -> list[int]:
        return self.samples[: len(set(self.ids))]

    @property
    def sizes(self) -> list[list[int]]:
        return [[len(step.samples) for step in steps] for steps in self.steps]

    def after(self, batches: int) -> "Epoch":
        return Epoch([steps[batches:] for steps in self.steps])


class Job:
    """A training script, from its start."""

    def __init__(self, example: Example, spec: LoaderSpec, seed: int = 0) -> None:
        self.example, self.spec = example, spec
        # The seedable sampler's docs ask for one seed on all ranks.
        torch.manual_seed(seed + example.rank * (not spec.is_seedable and example["seed_by_rank"]))
        # Without save_state, nothing tells a new job where in an accumulation the old one was.
        self.accumulates = spec.resume in (None, "save_state")
        self.accelerator = self._accelerator()
        self.loader = self.accelerator.prepare(make_loader(example, spec))
        self.model = None
        if self.accumulates and spec.is_even and example["model"]:
            model = new_model()
            self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
                model, *new_optimizer(model)
            )
        if example["evaluation"]:
            rows = range(2 * spec.step_size + 1)
            self.other_loader = self.accelerator.prepare(torch.utils.data.DataLoader(rows, spec.batch_size))

    def _accelerator(self) -> Any:
        example, spec = self.example, self.spec
        loading = call_if_offered(
            offered(accelerate.utils, "DataLoaderConfiguration"),
            split_batches=spec.splits,
            dispatch_batches=spec.dispatch,
            even_batches=spec.is_even,
            use_seedable_sampler=spec.is_seedable,
            data_seed=example["data_seed"] if spec.is_seedable else None,
            non_blocking=example["non_blocking"] or None,
            use_stateful_dataloader=spec.is_stateful or None,
        )
        self.window = example["accumulation_steps"] if self.accumulates else 1
        self.ends_window = self.window == 1 or example["sync_with_dataloader"]
        accumulation = call_if_offered(
            accelerate.utils.GradientAccumulationPlugin,
            num_steps=self.window,
            sync_with_dataloader=self.ends_window,
            sync_each_batch=(self.window > 1 and example["sync_each_batch"]) or None,
        )
        accelerator = accelerate.Accelerator(
            cpu=True, dataloader_config=loading, gradient_accumulation_plugin=accumulation
        )
        if accelerator.num_processes != spec.ranks:
            raise NotOffered("this release does not see the other ranks on CPU")
        return accelerator

    def number_of(self, epoch: int) -> int:
        """A script that names its epochs need not count as the loader would."""
        return 3 + 2 * epoch if self.example["set_epoch"] else epoch

    def loader_for(self, epoch: int, skips: Sequence[int] = ()) -> Any:
        loader, sets = self.loader, self.example["set_epoch"]
        if sets == "loader":
            loader.set_epoch(self.number_of(epoch))
        for batches in skips:
            loader = self.accelerator.skip_first_batches(loader, batches)
        if sets == "loader that skips":
            loader.set_epoch(self.number_of(epoch))
        return loader

    def run(self, epoch: int, skips: Sequence[int] = ()) -> Epoch:
        loader = self.loader_for(epoch, skips)
        length = len(loader) if self.spec.dataset != "stream" and self.example["len"] else None
        by_rank = gather((list(self.steps(loader)), length)).values()
        return Epoch([steps for steps, _ in by_rank], [length for _, length in by_rank])

    def steps(self, loader: Any) -> Iterator[Step]:
        accelerator, example = self.accelerator, self.example
        for index, batch in enumerate(loader):
            step = Step(samples_in(batch), accelerator.gradient_state.end_of_dataloader)
            # Ranks with unequal batches cannot gather them.
            if self.spec.is_even and (form := example["gather_for_metrics"]):
                step.gather_for_metrics = (
                    samples_in(accelerator.gather_for_metrics(batch))
                    if form == "batch"
                    else accelerator.gather_for_metrics(step.samples, use_gather_object=True)
                )
            if self.accumulates:
                self._train(step)
            if index == 0 and example["evaluation"]:
                with torch.random.fork_rng(devices=[]):
                    list(itertools.islice(self.other_loader, None if example["evaluation"] == "whole" else 1))
            yield step

    def _train(self, step: Step) -> None:
        with self.accelerator.accumulate(self.model):
            step.sync_gradients = self.accelerator.sync_gradients
            if self.model:
                self.accelerator.backward(loss_of(self.model, step.samples))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                weights = self.accelerator.unwrap_model(self.model).named_parameters()
                step.weights = {name: weight.tolist() for name, weight in weights}


def restarted(job: Job, epoch: int, done: int, count: int) -> list[Epoch]:
    """What is left of the epoch, which has `count` batches, and the next epoch."""
    example, spec = job.example, job.spec
    again = 1 < done < count and not job.model and example["repeated"]
    for start, end in itertools.pairwise([0, done - 1, done] if again else [0, done]):
        running = job.steps(job.loader_for(epoch, [start] if start and not spec.is_stateful else []))
        list(itertools.islice(running, end - start))
        job = _successor(job, example.folder / f"{done}-{end}")
    if done < count or not done:
        first = job.run(epoch, [done] if done and not spec.is_stateful else [])
        # A state from an epoch's end may finish that epoch with an empty pass, or start the next.
        is_spent = spec.is_stateful and not done and not first.samples
        return [job.run(epoch) if is_spent else first, job.run(epoch + 1)]
    following = job.run(epoch + 1)
    is_spent = spec.is_stateful and not following.samples
    return [Epoch([[]] * spec.ranks, [None]), job.run(epoch + 1) if is_spent else following]


def _successor(stopped: Job, folder: Path) -> Job:
    example, spec = stopped.example, stopped.spec
    if spec.resume == "state_dict":
        # Some samplers draw from torch's own generator, which is the script's to save.
        state, randomness = copy.deepcopy(stopped.loader.state_dict()), torch.get_rng_state()
        job = Job(example, spec)
        job.loader.load_state_dict(state)
        torch.set_rng_state(randomness)
        return job
    # In rank order, so that the same rank wins each time where several write one file.
    deadline = time.monotonic() + 2
    while (
        example.rank and not (folder / f"saved-{example.rank - 1}").exists() and time.monotonic() < deadline
    ):
        time.sleep(0.001)
    stopped.accelerator.save_state(str(folder))
    (folder / f"saved-{example.rank}").touch()
    distributed.barrier()
    job = Job(example, spec)
    job.accelerator.load_state(str(folder))
    return job


def new_model() -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return torch.nn.Linear(2, 1)


def new_optimizer(model: Any, moves: int = 1) -> tuple[Any, Any]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _DECAY ** (moves * step))


def loss_of(model: Any, samples: list[int]) -> Any:
    ids = torch.tensor([id_of(sample) for sample in samples]).float()
    return (model(torch.stack([ids.sin(), ids.cos()], 1))[:, 0] - ids % 3).square().mean()
