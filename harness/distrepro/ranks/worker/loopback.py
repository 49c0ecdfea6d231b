"""Keeps the store of a group that a test starts itself on loopback; torch's listens on every interface."""

import contextlib
import itertools
import socket
import sys
from typing import Any

from distrepro.ranks.worker.import_hooks import when_imported


def keep_stores_local(lasting_port: int | None) -> None:
    """`lasting_port` is that of a server which outlives each group, and so keeps the earlier groups' keys."""
    when_imported("torch.distributed.rendezvous", lambda rendezvous: _patch(rendezvous, lasting_port))


def _patch(rendezvous: Any, lasting_port: int | None) -> None:
    store_class = rendezvous.TCPStore
    groups = itertools.count()

    def local_store(*arguments: Any, **keywords: Any) -> Any:
        given = (
            dict(zip(("host_name", "port", "world_size", "is_master"), arguments, strict=False)) | keywords
        )
        if given.get("is_master") and given.get("host_name") in ("127.0.0.1", "localhost"):
            with contextlib.suppress(OSError):  # taken: torch shares a server that this process already has
                keywords["master_listen_fd"] = socket.create_server(("127.0.0.1", given["port"])).detach()
        store = store_class(*arguments, **keywords)
        if given.get("port") != lasting_port:
            return store
        return sys.modules["torch.distributed"].PrefixStore(f"group{next(groups)}", store)

    rendezvous.TCPStore = local_store
