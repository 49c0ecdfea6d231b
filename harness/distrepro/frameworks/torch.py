"""How torch starts on a rank."""

from typing import Any

from distrepro.world_config import RankConfig

_stores: list[Any] = []  # the server must outlive a test's `destroy_process_group`


def join(config: RankConfig) -> None:
    import torch
    import torch.distributed as distributed

    if config.backend == "nccl":
        torch.cuda.set_device(config.local_rank)
    if distributed.is_initialized():  # by an import, from the same variables
        return
    path, size = config.store_path, config.world_size
    store = distributed.FileStore(path) if path else _tcp_store(distributed, config)
    backend = "cpu:gloo,cuda:nccl" if config.gloo_for_cpu else config.backend
    distributed.init_process_group(backend, store=store, rank=config.rank, world_size=size)


def _tcp_store(distributed: Any, config: RankConfig) -> Any:
    store = store_on_socket(
        distributed.TCPStore,
        config.host,
        config.port,
        is_master=config.rank == 0,
        wait_for_workers=False,
        multi_tenant=True,  # a test that starts the group again, by env://, shares this server
        master_listen_fd=config.listener,
    )
    _stores.append(store)
    return distributed.PrefixStore("distrepro", store)


def store_on_socket(store_class: Any, *arguments: Any, **keywords: Any) -> Any:
    """The usual server of torch 2.6 and 2.7 refuses a `master_listen_fd`, which the older one takes."""
    try:
        return store_class(*arguments, **keywords)
    except NotImplementedError:
        return store_class(*arguments, **{**keywords, "use_libuv": False})


def device(config: RankConfig) -> Any:
    import torch

    return torch.device("cuda", config.local_rank) if config.backend == "nccl" else torch.device("cpu")
