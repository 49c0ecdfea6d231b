"""A script for a layer's own Python. It compiles the files listed on standard input, by way of a store."""

import contextlib
import hashlib
import importlib.util
import json
import os
import py_compile
import sys
from pathlib import Path

_SOURCE_HASH = slice(8, 16)  # in a .pyc file, by PEP 552


def compile_once(source: Path, store: Path) -> None:
    """On import, Python checks such bytecode against the source's hash, and gives it the source's path."""
    content, compiled = source.read_bytes(), Path(importlib.util.cache_from_source(str(source)))
    if compiled.is_file() and compiled.read_bytes()[_SOURCE_HASH] == importlib.util.source_hash(content):
        return
    compiler = f"{sys.version} {sys.flags.optimize}\n".encode()
    stored = store / hashlib.sha256(compiler + content).hexdigest()
    compiled.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # it is not stored yet, or this disk has no hard links
        os.link(stored, compiled)
        return
    try:
        py_compile.compile(
            str(source), doraise=True, invalidation_mode=py_compile.PycInvalidationMode.CHECKED_HASH
        )
    except py_compile.PyCompileError:  # a template, or a file for another Python: its import would say so
        return
    with contextlib.suppress(OSError):  # another build has just stored it
        os.link(compiled, stored)


if __name__ == "__main__":
    for name in json.load(sys.stdin):
        try:
            compile_once(Path(name), Path(sys.argv[1]))
        except OSError as error:
            sys.exit(f"cannot byte-compile {name}: {error.strerror}")
