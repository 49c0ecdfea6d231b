"""`SyntheticDataIterator` shards its (batch, sequence) arrays by `data_sharding`, a setting with one
dimension, while the training step expects the two of `input_data_sharding_logical_axes`. On a mesh of data
and FSDP axes the shards are right and only the spec differs. With a context axis, which should split the
sequence, each device holds one whole row in place of half of two rows.
"""

import importlib
import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy
from jax.sharding import AxisType, Mesh, PartitionSpec

from distrepro.cases import Case, NotOffered

CASE = Case(
    id="maxtext-4122",
    package="maxtext",
    title="SyntheticDataIterator gives 2D batches a 1D sharding",
    link="https://github.com/AI-Hypercomputer/maxtext/pull/4122",
    kind="silent",
    when="Training or benchmarking with dataset_type=synthetic.",
    harm="Batches lack the sharding that the step expects; with context parallelism their shards are wrong.",
    symptom=r"AssertionError: inputs on the mesh .* has the 1D spec \w+\(\('\w+', '\w+'\),?\)",
    component=[
        "maxtext.input_pipeline.synthetic_data_processing:SyntheticDataIterator",
        "MaxText.input_pipeline.synthetic_data_processing:SyntheticDataIterator",
    ],
    variants={"shard_mode": ["auto", "explicit"]},
    framework="jax",
    devices=4,
    timeout=180,
    features=["jax"],
    signs=["synthetic"],
    at_fault="maxtext.input_pipeline.synthetic_data_processing:SyntheticDataIterator.__init__",
)

LENGTH = 16
ARRAYS = [f"{side}{part}" for side in ("inputs", "targets") for part in ("", "_position", "_segmentation")]


def configure(axes: dict[str, int], shard_mode: str, folder: Path) -> Any:
    """MaxText's own configuration, for one row a device: batches of (8, 16) on two ranks."""
    if importlib.util.find_spec("maxtext"):
        package, reader = "maxtext", "maxtext.configs.pyconfig"
    elif importlib.util.find_spec("MaxText"):
        package, reader = "MaxText", "MaxText.pyconfig"
    else:
        return configure_without_maxtext()
    base = Path(importlib.import_module(package).__path__[0], "configs", "base.yml")
    settings: dict[str, Any] = {f"ici_{axis}_parallelism": size for axis, size in axes.items()}
    if "\nshard_mode:" in base.read_text(encoding="utf-8"):
        settings["shard_mode"] = shard_mode
    elif shard_mode != "auto":
        raise NotOffered("this release has no shard_mode")
    return importlib.import_module(reader).initialize(
        ["", str(base)],
        run_name="synthetic",
        base_output_directory=str(folder),
        dataset_type="synthetic",
        per_device_batch_size=1,
        max_target_length=LENGTH,
        max_prefill_predict_length=4,
        packing=False,
        enable_checkpointing=False,
        skip_jax_distributed_system=True,
        jax_cache_dir="",
        log_config=False,
        **settings,
    )


def configure_without_maxtext() -> Any:
    """The few settings that an iterator reads, for one that does not come from MaxText."""
    return SimpleNamespace(
        mesh_axes=["data", "fsdp", "context", "tensor"],
        data_sharding=[["data", "fsdp", "context", "tensor"]],
        input_data_sharding_logical_axes=["batch", "length"],
        logical_axis_rules=[["batch", ["data", "fsdp"]], ["length", ["context"]]],
        global_batch_size_to_load=jax.device_count(),
        max_target_length=LENGTH,
        vocab_size=32_000,
    )


def first_batch(iterator: Any, axes: dict[str, int], shard_mode: str, folder: Path) -> Any:
    config = configure(axes, shard_mode, folder)
    names = tuple(config.mesh_axes)
    devices = numpy.array(jax.devices()).reshape([axes.get(name, 1) for name in names])
    axis_type = AxisType.Explicit if shard_mode == "explicit" else AxisType.Auto
    batch = next(iterator(config, Mesh(devices, names, axis_types=(axis_type,) * len(names))))

    positions = numpy.tile(numpy.arange(LENGTH), (jax.device_count(), 1))
    for name in ARRAYS:
        assert batch[name].shape == positions.shape, f"{name} has the shape {batch[name].shape}"
    for shard in batch["inputs_position"].addressable_shards:
        numpy.testing.assert_array_equal(shard.data, positions[shard.index])
    for name in ("inputs", "targets"):
        tokens = numpy.concatenate([shard.data for shard in batch[name].addressable_shards], axis=None)
        assert 0 <= tokens.min() < tokens.max() < config.vocab_size, f"{name} holds the tokens {tokens}"
    return batch


def spec_of(array: Any) -> Any:
    """An array's spec without the mesh axes of size 1, which split nothing."""
    dimensions = []
    for entry in array.sharding.spec:
        names = (entry,) if isinstance(entry, str) else entry or ()
        kept = tuple(name for name in names if array.sharding.mesh.shape[name] > 1)
        dimensions.append(kept[0] if len(kept) == 1 else kept or None)
    return PartitionSpec(*dimensions)


def control(component: Any, shard_mode: str, shared_tmp_path: Path) -> None:
    batch = first_batch(component, {"data": 2, "fsdp": jax.device_count() // 2}, shard_mode, shared_tmp_path)
    for name in ARRAYS:
        shard = batch[name].addressable_data(0).shape
        assert shard == (1, LENGTH), f"{name} has shards of {shard}, expected one row a device"


def trigger(component: Any, shard_mode: str, shared_tmp_path: Path) -> None:
    half = jax.device_count() // 2
    faults = []
    for axes, right_spec, right_shard in [
        ({"fsdp": half, "context": 2}, PartitionSpec("fsdp", "context"), (2, LENGTH // 2)),
        ({"data": 2, "fsdp": half}, PartitionSpec(("data", "fsdp"), None), (1, LENGTH)),
    ]:
        batch = first_batch(component, axes, shard_mode, shared_tmp_path)
        for name in ARRAYS:
            spec, shard = spec_of(batch[name]), batch[name].addressable_data(0).shape
            if (tuple(spec), shard) != (tuple(right_spec), right_shard):
                faults.append(
                    f"{name} on the mesh {axes} has the {len(spec)}D spec {spec} and shards of {shard}, "
                    f"expected {right_spec} and {right_shard}"
                )
                break
    assert not faults, "\n".join(faults)
