"""Reading files of a bounded size, and writing them whole or not at all."""

import json
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from distrepro.errors import UserError

MAX_TEXT_BYTES = 16 * 2**20

# Colours from a terminal, and the BOM in the middle of files that were joined end to end.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|\ufeff")


def read_bounded(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > limit:
        raise UserError(f"{path} is larger than the limit of {limit / 2**20:g} MiB")
    return content


def read_text(path: Path) -> str:
    """As people save it: in UTF-8 or UTF-16, with any line ends. What does not decode is in a comment."""
    content = read_bounded(path, MAX_TEXT_BYTES)
    text = content.decode(json.detect_encoding(content), "replace")
    if "\0" in text:
        raise UserError(f"{path} is not text, or mixes encodings; save it as UTF-8")
    return _INVISIBLE.sub("", text).replace("\xa0", " ").replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, text: str) -> None:
    """A kill or a full disk leaves the earlier file as it was."""
    content = text.encode("utf-8", "backslashreplace")
    try:
        if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
            with path.open("ab") as file:
                file.write(content)
        else:
            _replace(path.resolve(), content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def checked_output(path: Path | None) -> Path | None:
    """Says now that it cannot be written, not after an hour's run."""
    if path:
        nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
        if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise UserError(f"cannot write {path}: {nearest} is not writable, or is no folder")
    return path


def refuse_overwriting(output: Path | None, inputs: Sequence[Path]) -> None:
    if output and output.is_file() and any(path.exists() and path.samefile(output) for path in inputs):
        raise UserError(f"{output} is one of the files to read; write to another")


def _replace(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
