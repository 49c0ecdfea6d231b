"""The standard library as it was before any test ran, for the code that speaks to the supervisor.

A test's mocks are still in place while its failure is reported. So that code calls only what is here, or
methods of types written in C, and its modules begin with `__builtins__ = unmocked.BUILTINS`.
"""

import builtins
import contextlib
import importlib.util
import os
import socket
import sys
import time
from typing import Any

BUILTINS: Any = dict(vars(builtins))


def _own_copy(name: str) -> Any:
    spec: Any = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = BUILTINS
    spec.loader.exec_module(module)
    return module


class Real:
    """In a class, since freezegun and pyfakefs search every module for the functions that they replace."""

    JSONEncoder = _own_copy("json.encoder").JSONEncoder
    JSONDecoder = _own_copy("json.decoder").JSONDecoder
    socket = socket.SocketType
    suppress = contextlib.suppress
    exit = os._exit
    getpid = os.getpid
    monotonic = time.monotonic
    exception = sys.exception
    getframe = sys._getframe
