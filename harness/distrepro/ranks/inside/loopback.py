"""Keeps the store of a group that a test starts itself on loopback; torch's listens on every interface."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from distrepro.ranks.inside.importing import when_imported


def keep_stores_local() -> None:
    when_imported("torch.distributed.rendezvous", _patch)


def _patch(rendezvous: Any) -> None:
    store_class = rendezvous.TCPStore

    def local_store(*arguments: Any, **keywords: Any) -> Any:
        given = (
            dict(zip(("host_name", "port", "world_size", "is_master"), arguments, strict=False)) | keywords
        )
        if given.get("is_master") and given.get("host_name") in ("127.0.0.1", "localhost"):
            with contextlib.suppress(OSError):  # taken: torch shares a server that this process already has
                keywords["master_listen_fd"] = socket.create_server(("127.0.0.1", given["port"])).detach()
        return store_class(*arguments, **keywords)

    rendezvous.TCPStore = local_store
