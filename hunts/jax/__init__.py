"""JAX on several processes, against the same function on one device.

An example takes one group of expressions through several shardings. Each rank checks the shards that it
holds. It goes on after a wrong result, since the other ranks may have seen none.
"""

import contextlib
import importlib
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from distrepro.cases import NotOffered
from distrepro.hunting.example import Complaint, Example, Hunt, Option
from distrepro_hunts.common.releases import offered
from distrepro_hunts.jax.checkpoints import check_round_trip
from distrepro_hunts.jax.expressions import COLLECTIVES, OPERATIONS, arguments
from distrepro_hunts.jax.meshes import AXES, difference, mesh_of, placed, specs_for

OPTIONS = {
    "operation": Option(*OPERATIONS, *COLLECTIVES, "checkpoint", main=True),
    "indices": Option("inside", "last", "past the end", "negative", "before the start", chance=0.8),
    "rows_each": Option(4, 2, 3, 5, chance=0.5),
    "gradient": Option(False, True),
    "seed": Option(0, 1, 2, 3, 4, 5, chance=0.8),  # decides the values, and the shardings after the first
    # The mesh is ranks by devices.
    "ranks": Option(2, 3, chance=0.15),
    "devices": Option(2, 1, chance=0.25),
    "mesh": Option("as listed", "reversed", "transposed", chance=0.2),
    # How a result is split: as jit is told, by a constraint in the program, by the compiler, or by its type.
    "mode": Option("out_shardings", "constraint", "no jit", "explicit"),
    "partitioner": Option("default", "other", chance=0.2),  # Shardy or GSPMD
    # shard_map
    "axis": Option("both", *AXES),
    "check_vma": Option(True, False),
    # orbax
    "restored_mesh": Option("as listed", "reversed", "transposed", chance=0.6),
    "spec_shift": Option(1, 0, 2, 3, chance=0.6),
    "saved_dtype": Option("float32", "bfloat16", "int32"),
    "asynchronous": Option(True, False),
    "donated": Option(False, True),
    "replica_parallel": Option(True, False),
    "ocdbt": Option(True, False),
    "zarr3": Option(False, True),
}

_SHARDINGS = 3  # for each expression
_ARRAYS = ("x", "y", "w", "v", "i", "at")

Function = Callable[[dict[str, Any]], Any]
Trial = tuple[str, Callable[[], Any], Any]  # how it is split, what computes it, and what that should give


def run(example: Example) -> None:
    jax.config.update("jax_disable_most_optimizations", True)  # those of LLVM, not those of the partitioner
    jax.config.update("jax_threefry_partitionable", True)
    operation = example["operation"]
    codes = {**OPERATIONS, **COLLECTIVES}.get(operation, [])
    indices = example["indices"] if re.search(r"\b(i|at)\b", " ".join(codes)) else "inside"
    arrays = arguments(jax.device_count(), example["rows_each"], indices, example["seed"])
    if not codes:
        return check_round_trip(example, arrays)
    if example["partitioner"] == "other":
        jax.config.update("jax_use_shardy_partitioner", not offered(jax.config, "jax_use_shardy_partitioner"))
    wrong, errors, compared = [], [], 0
    for code in codes:
        trials = _mapped if operation in COLLECTIVES else _partitioned
        for way, compute, expected in trials(example, code, arrays):
            try:
                got = compute()
            except Exception as error:  # tracing and compiling fail on every rank alike
                errors.append(error)
                continue
            compared += 1
            for what, found in zip(
                ("value", "gradient"), map(_first_difference, got, expected), strict=False
            ):
                if found:
                    wrong.append(Complaint(f"{operation} gives a wrong {what}", f"`{code}` {way}; {found}"))
    assert not wrong, wrong[0]
    # With shardings in types, JAX turns down whatever it has no rule for, in errors of many kinds.
    is_typed = operation in OPERATIONS and example["mode"] == "explicit"
    if crashes := [each for each in errors if not (is_typed or isinstance(each, NotImplementedError))]:
        raise crashes[0]
    if not compared:
        raise NotImplementedError(errors[0])
    return None


def _first_difference(got: Any, expected: Any) -> str:
    return next(filter(None, map(difference, jax.tree.leaves(got), jax.tree.leaves(expected))), "")


def _function(code: str, **sizes: Any) -> Function:
    names = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, **sizes}
    return lambda arrays: eval(code, names | arrays)


def _with_gradient(example: Example, function: Function, arrays: dict[str, Any]) -> Function:
    """The new function gives the value, and the gradient of the floats if the example has one."""
    floats = [name for name, each in arrays.items() if each.dtype == "float32"]
    if not (floats and jax.eval_shape(function, arrays).dtype == "float32" and example["gradient"]):
        return lambda given: (function(given),)

    def both(given: dict[str, Any]) -> Any:
        value, pull_back = jax.vjp(
            lambda some: function(given | some), {name: given[name] for name in floats}
        )
        # These do not depend on the value, whose rounding errors they would enlarge.
        weights = jax.numpy.cos(jax.numpy.arange(value.size, dtype="float32")).reshape(value.shape)
        return value, pull_back(jax.numpy.zeros_like(value) + weights)

    return both


def _constrained(function: Function, sharding: Any) -> Function:
    return lambda given: jax.lax.with_sharding_constraint(function(given), sharding)


def _partitioned(example: Example, code: str, arrays: dict[str, Any]) -> Iterator[Trial]:
    mode, generator = example["mode"], random.Random(f"{example['seed']} {code}")
    mesh = mesh_of(example["mesh"], is_explicit=mode == "explicit")
    a, b = arrays["x"].shape
    used = {name: arrays[name] for name in _ARRAYS if re.search(rf"(?<![.'\w]){name}\b", code)}
    plain = _function(code, a=a, b=b, n=mesh.size)
    function = _with_gradient(example, plain, used)
    expected = jax.jit(function)(used)
    for number in range(_SHARDINGS):
        choose = generator.choice if number else lambda specs: specs[0]
        specs = {name: choose(specs_for(each.shape, mesh)) for name, each in used.items()}
        given = {name: placed(each, mesh, specs[name]) for name, each in used.items()}
        # Only inside a program may an array be split unevenly.
        shape = expected[0].shape if mode != "constraint" else (mesh.size,) * expected[0].ndim
        out = NamedSharding(mesh, choose(specs_for(shape, mesh)))

        def compute(given: Any = given, out: Any = out) -> Any:
            if mode == "out_shardings":
                return jax.jit(function, out_shardings=(out, None)[: len(expected)])(given)
            if mode == "constraint":
                return _compiled(example, _constrained(plain, out), used, given)
            with offered(jax, "set_mesh")(mesh) if mode == "explicit" else contextlib.nullcontext():
                return (jax.jit(function) if mode == "explicit" else function)(given)

        ways = ", ".join(f"{name} {tuple(spec)}" for name, spec in specs.items())
        yield f"with {ways}, into {tuple(out.spec)}", compute, expected


def _mapped(example: Example, code: str, arrays: dict[str, Any]) -> Iterator[Trial]:
    """On one device, `vmap` with the mesh's names stands for `shard_map`."""
    mesh, axis = mesh_of(example["mesh"]), AXES if example["axis"] == "both" else example["axis"]
    used, spec = {name: arrays[name] for name in ("x", "y")}, PartitionSpec(AXES)
    size = mesh.size if axis == AXES else mesh.shape[axis]

    def on_one_device(given: dict[str, Any]) -> Any:
        blocks = {name: each.reshape(*mesh.devices.shape, -1, each.shape[1]) for name, each in given.items()}
        if axis == AXES:  # vmap has few collectives over two names at once
            blocks = {name: each.reshape(1, size, *each.shape[2:]) for name, each in blocks.items()}
        # The collective's axis is the inner one, since vmap's rules for passing one through have faults.
        outer = 1 if axis == AXES[0] else 0
        of_blocks = jax.vmap(_function(code, n=size, axis="inner"), axis_name="inner")
        result = jax.vmap(of_blocks, in_axes=outer, out_axes=outer)(blocks)
        return result.reshape(-1, *result.shape[3:])

    shard_map = getattr(jax, "shard_map", None)
    check = {"check_vma" if shard_map else "check_rep": example["check_vma"]}
    shard_map = shard_map or importlib.import_module("jax.experimental.shard_map").shard_map
    mapped = shard_map(
        _function(code, n=size, axis=axis), mesh=mesh, in_specs=(spec,), out_specs=spec, **check
    )
    try:
        expected = jax.jit(_with_gradient(example, on_one_device, used))(used)
    except NotImplementedError as error:
        raise NotOffered(f"vmap cannot stand in for this collective: {error}") from error
    for way in specs_for(used["x"].shape, mesh)[:2]:
        given = {name: placed(each, mesh, way) for name, each in used.items()}
        yield f"with {tuple(way)}", partial(_compiled, example, mapped, used, given), expected


def _compiled(example: Example, function: Function, arrays: dict[str, Any], given: dict[str, Any]) -> Any:
    return jax.jit(_with_gradient(example, function, arrays))(given)


HUNT = Hunt(package="jax", requires=["orbax-checkpoint"], framework="jax", options=OPTIONS, run=run)
