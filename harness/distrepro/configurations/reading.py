"""Reads a DeepSpeed or an accelerate file, or the DeepSpeed settings that one of TrainingArguments names."""

import json
import os
from dataclasses import replace
from pathlib import Path

from distrepro.configurations import accelerate_file, deepspeed_file
from distrepro.configurations.accelerate_file import NESTED
from distrepro.configurations.model import Configuration, Document, Entry
from distrepro.configurations.syntax import read_document
from distrepro.errors import UserError
from distrepro.text import one_line

# Such a file shares keys with DeepSpeed's, such as gradient_accumulation_steps, and these tell it apart.
_OF_TRAINING_ARGUMENTS = (
    *("deepspeed", "output_dir", "per_device_train_batch_size", "learning_rate", "num_train_epochs"),
    *("max_steps", "model_name_or_path"),
)


def read_configuration(path: Path) -> Configuration:
    document = read_document(path)
    if document.has("distributed_type") or document.has("compute_environment"):
        return _from_accelerate(path, document)
    if any(map(document.has, _OF_TRAINING_ARGUMENTS)):
        return _from_training_arguments(path, document)
    if document.is_yaml or not deepspeed_file.is_deepspeed_file(document):
        raise UserError(
            f"{path} is neither an accelerate file, which has distributed_type, nor a DeepSpeed file, "
            "which is JSON with keys such as zero_optimization"
        )
    return Configuration(path, "deepspeed", deepspeed_file.settings_of(document))


def _from_accelerate(path: Path, document: Document) -> Configuration:
    own = Configuration(path, "accelerate", accelerate_file.settings_of(document))
    if not own.find("distributed_type"):
        raise UserError(f"{path}: distributed_type is missing, and accelerate needs it")
    naming = accelerate_file.nested_entry(document)
    if own.get("distributed_type") != "DEEPSPEED" or not naming:
        return own
    nested = _located(naming, path.parent)
    inner = read_document(nested)
    if inner.is_yaml or not inner.has("zero_optimization"):
        raise UserError(
            f"{naming.where}: {NESTED} must name a JSON file with zero_optimization; {nested} is none"
        )
    passed_on = [replace(each, is_for_deepspeed=True) for each in deepspeed_file.settings_of(inner)]
    return replace(own, settings=[*own.settings, *passed_on], nested=nested)


def _from_training_arguments(path: Path, document: Document) -> Configuration:
    own = [each for each in document.entries if each.keys[0] == "deepspeed" and not each.is_replaced]
    if inline := [replace(each, keys=each.keys[1:]) for each in own if each.keys[1:]]:
        inline = [replace(each, value=_typed(each.value)) for each in inline] if document.is_yaml else inline
        return Configuration(path, "deepspeed", deepspeed_file.settings_of(Document(inline, is_yaml=False)))
    if not (own and own[0].value):
        if document.has("zero_optimization") and not document.is_yaml:  # DeepSpeed's, with a stray key
            return Configuration(path, "deepspeed", deepspeed_file.settings_of(document))
        raise UserError(
            f"{path} holds TrainingArguments, and has no `deepspeed`. Give the DeepSpeed or accelerate file "
            "that the run uses, or no --config."
        )
    inner = read_document(nested := _located(own[0], path.parent))
    if inner.is_yaml or not deepspeed_file.is_deepspeed_file(inner):
        raise UserError(f"{own[0].where}: deepspeed must name a DeepSpeed file in JSON; {nested} is none")
    return Configuration(path, "deepspeed", deepspeed_file.settings_of(inner), nested)


def _typed(value: object) -> object:
    """A number or a flag, for YAML's text."""
    try:
        return json.loads(value.lower()) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _located(naming: Entry, beside: Path) -> Path:
    """The frameworks look in the current folder. People also keep the two files side by side."""
    if not isinstance(naming.value, str):
        raise UserError(f"{naming.where}: {naming.name} must be a path")
    # Reading a pipe or a device could wait for ever.
    if found := next(filter(os.path.isfile, [Path(naming.value), beside / naming.value]), None):
        return found
    places = "" if os.path.isabs(naming.value) else f" in the current folder or in {beside.absolute()}"
    raise UserError(
        f"{naming.where}: {naming.name} names {one_line(naming.value)}, and there is no such file{places}"
    )
