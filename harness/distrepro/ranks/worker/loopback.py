"""Keeps the store of a group that a test starts itself on loopback; torch's listens on every interface."""

import collections
import contextlib
import socket
import sys
from dataclasses import dataclass, field
from typing import Any

from distrepro.frameworks.torch import store_on_socket
from distrepro.ranks.worker.import_hooks import when_imported

_PARAMETERS = ("host_name", "port", "world_size", "is_master")


@dataclass
class _Stores:
    is_patched: bool = False
    lasting_port: int | None = None
    file: str | None = None
    started: collections.Counter[int] = field(default_factory=collections.Counter)  # groups, by port


_stores = _Stores()


def keep_stores_local(lasting_port: int | None = None, file: str | None = None) -> None:
    """`lasting_port` is that of a server which outlives each group, and so keeps the earlier groups' keys.

    `file` is one that all ranks share. It stands in for the server of a torch before 2.1, which cannot be
    given a socket.
    """
    _stores.lasting_port, _stores.file = lasting_port, file
    if not _stores.is_patched:
        _stores.is_patched = True
        when_imported("torch.distributed.rendezvous", _patch)


def _patch(rendezvous: Any) -> None:
    store_class = rendezvous.TCPStore
    takes_socket = "master_listen_fd" in (store_class.__init__.__doc__ or "")

    def local_store(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(_PARAMETERS, arguments, strict=False)) | keywords
        is_local = given.get("host_name") in ("127.0.0.1", "localhost")
        if is_local and not takes_socket and _stores.file:
            return _apart(sys.modules["torch.distributed"].FileStore(_stores.file, -1), given["port"])
        if is_local and takes_socket and given.get("is_master"):
            with contextlib.suppress(OSError):  # taken: torch shares a server that this process already has
                keywords["master_listen_fd"] = socket.create_server(("127.0.0.1", given["port"])).detach()
        store = store_on_socket(store_class, *arguments, **keywords)
        return _apart(store, given["port"]) if given.get("port") == _stores.lasting_port else store

    rendezvous.TCPStore = local_store


def _apart(store: Any, port: int) -> Any:
    _stores.started[port] += 1
    return sys.modules["torch.distributed"].PrefixStore(f"group{_stores.started[port]}-{port}", store)
