"""Reads a DeepSpeed or an accelerate file, and the DeepSpeed file that the second may name."""

import os
from dataclasses import replace
from pathlib import Path

from distrepro.configurations import accelerate_file, deepspeed_file
from distrepro.configurations.accelerate_file import NESTED
from distrepro.configurations.model import Configuration, Document, Entry
from distrepro.configurations.syntax import read_document
from distrepro.errors import UserError
from distrepro.text import one_line


def read_configuration(path: Path) -> Configuration:
    document = read_document(path)
    if document.has("distributed_type") or document.has("compute_environment"):
        return _from_accelerate(path, document)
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


def _located(naming: Entry, beside: Path) -> Path:
    """accelerate looks in the current folder. People also keep the two files side by side."""
    if not isinstance(naming.value, str):
        raise UserError(f"{naming.where}: {NESTED} must be a path")
    # Reading a pipe or a device could wait for ever.
    if found := next(filter(os.path.isfile, [Path(naming.value), beside / naming.value]), None):
        return found
    places = "" if os.path.isabs(naming.value) else f" in the current folder or in {beside.absolute()}"
    raise UserError(
        f"{naming.where}: {NESTED} names {one_line(naming.value)}, and there is no such file{places}"
    )
