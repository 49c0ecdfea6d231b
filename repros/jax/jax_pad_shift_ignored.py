"""`lax.pad` with a negative width at one end and a positive one at the other shifts an array. If the input is
replicated and the result is split along that dimension, each device just takes its own part of the input.

Related, as a crash: https://github.com/jax-ml/jax/issues/39301
"""

from typing import Any

import jax
import numpy

from distrepro.cases import Case
from distrepro_repros.jax._arrays import split_result

CASE = Case(
    id="jax-pad-shift-ignored",
    package="jax",
    title="A shift by lax.pad is ignored when a replicated array becomes a sharded one",
    kind="silent",
    when="lax.pad shifts a replicated array along a dimension over which its result is sharded, as when "
    "targets are made from tokens for a sequence that is split.",
    harm="The result is the input, unshifted.",
    symptom=r"the array was not shifted",
    framework="jax",
    workaround="Slice the array, and pad it with jnp.pad.",
    found_by="jax",
    features=["jax"],
    signs=["pad"],
    no_patch="The fault is in the compiler, which Python cannot patch.",
)


def check(shift: Any, length: int, splits_input: bool) -> None:
    tokens = numpy.arange(1, length + 1, dtype=numpy.int32)
    got, expected = split_result(shift, tokens, splits_input=splits_input), [*tokens[1:].tolist(), 0]
    assert got != tokens.tolist(), f"the array was not shifted: got {got}, expected {expected}"
    assert got == expected, f"got {got}, expected {expected}"


def control(world_size: int) -> None:
    check(lambda x: jax.lax.pad(x, 0, [(-1, 1, 0)]), 4 * world_size, splits_input=True)


def trigger(world_size: int) -> None:
    check(lambda x: jax.lax.pad(x, 0, [(-1, 1, 0)]), 4 * world_size, splits_input=False)


def workaround(world_size: int) -> None:
    check(lambda x: jax.numpy.pad(x[1:], (0, 1)), 4 * world_size, splits_input=False)
