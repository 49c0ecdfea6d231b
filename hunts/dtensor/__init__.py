"""DTensor's values and gradients, against the same expression on plain tensors in one process.

A fork costs more than an expression, so an example takes one operation through all its expressions and
several placements. It goes on after a failure, and its message lists each expression that failed.
"""

import contextlib
import random
import re
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from distrepro.cases import NotOffered
from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro_hunts.dtensor.inputs import Inputs, Placements, arguments_of, placements_for
from distrepro_hunts.dtensor.operations import OPERATIONS, SECOND_OPERATIONS
from distrepro_hunts.dtensor.oracle import (
    Computation,
    FailedElsewhere,
    Reference,
    Wrong,
    reference,
    tell_all,
)

OPTIONS = {
    # What is computed: a few expressions of one kind.
    "operation": Option(*OPERATIONS, main=True),
    # One argument is sharded on each dimension in turn, or has each reduction pending. The seed decides the
    # values, the random placements and the order of the trials.
    "placement": Option("Shard", "Partial", main=True),
    "varied_argument": Option(0, 1, 2, chance=0.3),
    "other_arguments": Option("Replicate", "alike", "random", chance=0.6),
    "seed": Option(0, 1, 2, 3, chance=0.3),
    # The world. Four ranks make a mesh of two by two.
    "ranks": Option(2, 3, 4, chance=0.2),
    "hashes_differ": Option(False, True, chance=0.3),  # by rank, as the hashes of strings do under torchrun
    # The sizes and the strides.
    "shards": Option("even", "uneven", "one row each", "empty rows", "empty columns", chance=0.45),
    "transposed": Option(False, True, chance=0.15),
    # A second operation: all of them after a result that no argument is like, or one after every result.
    "chained": Option(False, True, chance=0.7),
    "second": Option("every", *SECOND_OPERATIONS, chance=0.15),
    # The gradient that reaches the result: placed as `full_tensor` places it, or otherwise.
    "incoming_gradient": Option(None, "Replicate", "Shard", "Partial", chance=0.2),
}

REFUSALS = "|".join(
    [
        "does not have a sharding strategy",
        "requires redistribution|cannot be performed without redistribution",
        "Cannot (flatten|unflatten|shard) (unevenly|tensor with)",
        "in-place operations that require placement changes",
        "redistribute from .* not supported|conversion is not supported|only support replicate to PartialSUM",
        "Redistribution from one partial type .* is unsupported",
        "Mixed Partial reduce types are not supported",
        "not supported with DTensor",
        "for tensor parallel convolution",
        "cannot be evenly sharded",
        "Cannot use ReduceOp.AVG with Gloo",
        # The hunt passes only DTensors: torch's own formula for the operation makes a plain tensor.
        "got mixed torch.Tensor and DTensor",
        # The result's shape, or the control flow, depends on the values.
        "DynamicOutputShapeException|DataDependentOutputException",
    ]
)
PRELOAD = ["torch._dynamo", "torch.distributed._local_tensor", "torch.utils._sympy.reference"]

_ON_ALL_RANKS = "Sharding propagation failed|got mixed"  # raised before a rank looks at its own part
_TWO_BY_TWO = 4
_MOST_FOLLOWED = 2  # results of one example, by every second operation


@dataclass(frozen=True)
class Trial:
    operation: str  # the last one
    code: str
    placements: Mapping[str, Placements]

    def __str__(self) -> str:
        placed = ", ".join(f"{name} {'+'.join(map(repr, each))}" for name, each in self.placements.items())
        return f"`{self.code}` with {placed.replace('dim=', '').replace('()', '')}"

    def followed_by(self, second: str, result: str) -> "Trial":
        *statements, last = self.code.split("; ")
        code = "; ".join([*statements, f"r = {last}", SECOND_OPERATIONS[second]])
        return replace(self, operation=f"{second} of {result}", code=code)


def run(example: Example) -> None:
    warnings.simplefilter("ignore")
    operation, seed = example["operation"], example["seed"]
    _fix_hashes(example.rank if example["hashes_differ"] else seed)
    mesh = init_device_mesh("cpu", (2, 2) if example.world_size == _TWO_BY_TWO else (example.world_size,))
    inputs = Inputs(mesh, sizes(example["shards"], example.world_size), seed, example["transposed"])
    trials = [
        Trial(operation, code, placements)
        for code in OPERATIONS[operation]
        for placements in _placements(example, arguments_of(code), random.Random(f"{seed} {code}"))
    ]
    if seed:
        random.Random(seed).shuffle(trials)
    checker = Checker(example, inputs)
    try:
        results = [(trial, checker.attempt(trial)) for trial in trials]
        for trial in _second_trials(example, results):
            checker.attempt(trial)
    finally:
        checker.raise_if_wrong()  # which matters more than a crash that came after it
    checker.raise_unless_passed()


def _fix_hashes(slot: int) -> None:
    """DTensor iterates over sets of placements. Left to each process's hash seed, what follows from that
    would come and go, and could not be told from other bugs. The lowest bits decide a small set's order."""
    Partial.__hash__ = lambda partial: zlib.crc32(partial.reduce_op.encode()) << 8 | slot


def sizes(shards: str, ranks: int) -> dict[str, int]:
    a, b, c = (each * ranks + (shards == "uneven") for each in (2, 3, 4))
    too_few = 4 if ranks == 3 else 1  # three ranks get 2, 2 and 0 of four
    a = {"one row each": ranks, "empty rows": too_few}.get(shards, a)
    return {"a": a, "b": too_few if shards == "empty columns" else b, "c": c}


def _placements(
    example: Example, names: list[str], generator: random.Random
) -> Iterator[dict[str, Placements]]:
    kind = Shard if example["placement"] == "Shard" else Partial
    leads = {name: [each for each in placements_for(name) if isinstance(each, kind)] for name in names}
    able = [name for name in names if leads[name]]
    if not able:
        return
    varied = able[example["varied_argument"] % len(able)] if able[1:] else able[0]
    for lead in leads[varied]:
        firsts = {name: lead if name == varied else _beside(lead, name, example, generator) for name in names}
        if example.world_size == _TWO_BY_TWO:
            yield {name: _with_second_axis(first, name, generator) for name, first in firsts.items()}
        else:
            yield {name: (first,) for name, first in firsts.items()}


def _beside(lead: Any, name: str, example: Example, generator: random.Random) -> Any:
    how, choices = example["other_arguments"], placements_for(name)
    if how == "random":
        return generator.choice(choices)
    return lead if how == "alike" and lead in choices else Replicate()


def _with_second_axis(first: Any, name: str, generator: random.Random) -> Placements:
    # A tensor may have only one kind of reduction pending.
    choices = [
        each
        for each in placements_for(name)
        if each == first or not (each.is_partial() and first.is_partial())
    ]
    return tuple(generator.sample([first, generator.choice(choices)], 2))


def _second_trials(example: Example, results: Sequence[tuple[Trial, Any]]) -> list[Trial]:
    """After one result of each sort."""
    if not example["chained"]:
        return []
    second = example["second"]
    sorts = {
        (result.placements, result.dtype, result.ndim > 0): (trial, _unusual(result))
        for trial, result in results
        if isinstance(result, DTensor)
    }
    if second != "every":
        return [trial.followed_by(second, unusual or "a result") for trial, unusual in sorts.values()]
    chosen = [(trial, unusual) for trial, unusual in sorts.values() if unusual][:_MOST_FOLLOWED]
    return [trial.followed_by(each, unusual) for trial, unusual in chosen for each in SECOND_OPERATIONS]


def _unusual(result: Any) -> str:
    """Names what the result has that no argument is given, if anything."""
    for placement in result.placements:
        if type(placement) not in (Replicate, Shard, Partial):
            return f"a {type(placement).__name__}"
        if placement.is_partial() and result.dtype == torch.bool:
            return "a Partial mask"
    return ""


class Checker:
    """Runs trials, and keeps how they ended."""

    def __init__(self, example: Example, inputs: Inputs) -> None:
        self._example, self._inputs = example, inputs
        self._references: dict[str, Reference | None] = {}
        self._wrong: list[tuple[Trial, Wrong]] = []
        self._crashes: list[Exception] = []
        self._refusals: list[Exception] = []
        self._has_compared = False

    def attempt(self, trial: Trial) -> Any:
        """The result, if there is just one and all is right."""
        if trial.code not in self._references:
            self._references[trial.code] = reference(trial.code, self._inputs)
        if not (expected := self._references[trial.code]):
            return None
        computation = Computation(trial.code, trial.placements, self._inputs)
        try:
            computation.check_values(expected)
            self._has_compared = True
            if expected.incoming:
                computation.check_gradients(expected, self._example["incoming_gradient"])
            return computation.results.get("the result")
        except Wrong as wrong:
            self._wrong.append((trial, wrong))
        except FailedElsewhere:
            pass  # that rank reports it
        except Exception as error:
            self._survive(trial, error)
        return None

    def _survive(self, trial: Trial, error: Exception) -> None:
        # Plain tensors took the expression, so an error of any type is DTensor's.
        failure = RuntimeError(f"{trial}: {type(error).__name__}: {error}")
        failure.__cause__ = error
        is_missing = isinstance(error, NotImplementedError)
        is_refusal = is_missing or re.search(REFUSALS, f"{error} {error.__cause__!r}")
        # With unequal shards the error may be one rank's alone, and have left the others in a collective.
        # A mesh of two by two makes such shards of small results.
        is_unequal = self._example["shards"] != "even" or (self._inputs.mesh.ndim > 1 and not is_refusal)
        if is_unequal and not (is_missing or re.search(_ON_ALL_RANKS, str(error))):
            raise failure
        (self._refusals if is_refusal else self._crashes).append(failure)
        with contextlib.suppress(Wrong, FailedElsewhere):
            tell_all(FailedElsewhere())

    def raise_if_wrong(self) -> None:
        if not self._wrong:
            return
        # In the table's order, so that the seed does not decide which failure speaks for the others.
        order = {code: number for number, code in enumerate(OPERATIONS[self._example["operation"]])}
        ordered = sorted(self._wrong, key=lambda each: order.get(each[0].code, len(order)))
        first, *rest = [
            Complaint(f"{trial.operation} gives a wrong {wrong.args[0]}", f"{trial}; {wrong.args[1]}")
            for trial, wrong in ordered
        ]
        figures = first.figures
        if others := list(dict.fromkeys(f"`{trial.code}`" for trial, _ in ordered))[1:]:
            figures += f". Also wrong: {', '.join(others)}"
        raise AssertionError(Complaint(first.what, "\n".join([figures, *map(str, rest)])))

    def raise_unless_passed(self) -> None:
        if self._crashes:
            raise self._crashes[0]
        if not self._has_compared:
            raise self._refusals[0] if self._refusals else NotOffered("no expression takes these arguments")


HUNT = Hunt(package="torch", options=OPTIONS, run=run, refusals=REFUSALS, preload=PRELOAD)
