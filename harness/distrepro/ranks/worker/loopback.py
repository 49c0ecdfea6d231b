"""Keeps the store of a group that a test starts itself on loopback; torch's listens on every interface."""

import collections
import contextlib
import functools
import socket
import sys
from typing import Any

from distrepro.frameworks.torch import store_on_socket
from distrepro.ranks.worker.watching.import_hooks import when_imported

_PARAMETERS = ("host_name", "port", "world_size", "is_master")


_lasting_port: int | None = None
_groups_by_port: collections.Counter[int] = collections.Counter()


def keep_stores_local(lasting_port: int | None = None) -> None:
    """`lasting_port` is that of a server which outlives each group, and so keeps the earlier groups' keys."""
    global _lasting_port
    _lasting_port = lasting_port
    _patch_once()


@functools.cache
def _patch_once() -> None:
    when_imported("torch.distributed.rendezvous", lambda module: _patch(module, module.TCPStore))


def _patch(rendezvous: Any, store_class: Any) -> None:
    def local_store(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(_PARAMETERS, arguments, strict=False)) | keywords
        port = given["port"]
        if given.get("host_name") in ("127.0.0.1", "localhost") and given.get("is_master"):
            with contextlib.suppress(OSError):  # taken: torch shares a server that this process already has
                keywords["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
        store = store_on_socket(store_class, *arguments, **keywords)
        if port != _lasting_port:
            return store
        _groups_by_port[port] += 1
        return sys.modules["torch.distributed"].PrefixStore(f"group{_groups_by_port[port]}-{port}", store)

    rendezvous.TCPStore = local_store
