"""A tree of sharded arrays, saved with orbax and restored on another mesh."""

from typing import Any

import jax
import numpy
import orbax.checkpoint as ocp
from jax.sharding import NamedSharding

from distrepro.hunting.example import Complaint, Example
from distrepro_hunts.common.releases import call_if_offered
from distrepro_hunts.jax.meshes import difference, mesh_of, placed, specs_for

_STEPS = 2


def check_round_trip(example: Example, arrays: dict[str, Any]) -> None:
    """Each array is saved once for each way to split it, and is restored in another way."""
    mesh, other = mesh_of(example["mesh"]), mesh_of(example["restored_mesh"])
    dtype, shift = example["saved_dtype"], example["spec_shift"]
    whole, saved_specs, targets = {}, {}, {}
    for name, value in arrays.items():
        theirs = specs_for(value.shape, other)
        for number, spec in enumerate(specs_for(value.shape, mesh)):
            key = f"{name}{number}"
            whole[key], saved_specs[key] = numpy.asarray(value).astype(jax.numpy.dtype(dtype)), spec
            sharding = NamedSharding(other, theirs[(number + shift) % len(theirs)])
            targets[key] = jax.ShapeDtypeStruct(value.shape, whole[key].dtype, sharding=sharding)

    def at_step(step: int) -> dict[str, Any]:
        return {key: numpy.asarray(value + step, value.dtype) for key, value in whole.items()}

    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=example["asynchronous"])
    with ocp.CheckpointManager(example.folder, options=options, item_handlers=_handler(example)) as manager:
        for step in range(_STEPS):
            tree = {key: placed(value, mesh, saved_specs[key]) for key, value in at_step(step).items()}
            manager.save(step, args=ocp.args.PyTreeSave(tree))
            if example["donated"]:  # as the next step of training does, while the files are being written
                jax.jit(lambda old: jax.tree.map(lambda each: each * 0, old), donate_argnums=0)(tree)
        manager.wait_until_finished()
        arguments = ocp.checkpoint_utils.construct_restore_args(targets)
        for step in range(_STEPS):
            restored = manager.restore(step, args=ocp.args.PyTreeRestore(targets, restore_args=arguments))
            for key, expected in at_step(step).items():
                assert restored[key].sharding == targets[key].sharding, Complaint(
                    "a restored array has a wrong sharding", f"{restored[key].sharding.spec}"
                )
                found = difference(restored[key], expected)
                way = f"saved as {saved_specs[key]} and restored as {targets[key].sharding.spec}"
                assert not found, Complaint("a restored array is wrong", f"{way}; {found}")


def _handler(example: Example) -> Any:
    handler = call_if_offered(
        ocp.type_handlers.ArrayHandler, use_replica_parallel=example["replica_parallel"]
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=example["ocdbt"],
        use_zarr3=example["zarr3"],
        type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, handler)),
    )
