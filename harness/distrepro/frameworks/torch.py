"""How torch starts on a rank."""

from __future__ import annotations

from typing import Any

from distrepro.frameworks import Place

_stores: list[Any] = []  # the server must outlive a test's `destroy_process_group`


def join(place: Place) -> None:
    import torch
    import torch.distributed as distributed

    if place.backend == "nccl":
        torch.cuda.set_device(place.local_rank)
    store = distributed.FileStore(place.store_path) if place.store_path else _tcp_store(distributed, place)
    distributed.init_process_group(place.backend, store=store, rank=place.rank, world_size=place.world_size)


def _tcp_store(distributed: Any, place: Place) -> Any:
    store = distributed.TCPStore(
        place.host,
        place.port,
        is_master=place.rank == 0,
        wait_for_workers=False,
        multi_tenant=True,  # a test that starts the group again, by env://, shares this server
        master_listen_fd=place.listener,
    )
    _stores.append(store)
    return distributed.PrefixStore("distrepro", store)


def device(place: Place) -> Any:
    import torch

    return torch.device("cuda", place.local_rank) if place.backend == "nccl" else torch.device("cpu")
