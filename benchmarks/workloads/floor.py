"""The least that fresh ranks can cost: a fork, gloo's start on the quickest store, and one all-reduce."""

import gc
import os
import socket
import sys
import time

import torch
import torch.distributed as dist


def rank_main(rank: int, size: int, listener: socket.socket) -> None:
    port, fd = listener.getsockname()[1], None if rank else listener.fileno()
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False, master_listen_fd=fd)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.all_reduce(torch.ones(1))
    os._exit(0)


size, count = map(int, sys.argv[1:])
gc.freeze()
began = time.perf_counter()
for _ in range(count):
    with socket.create_server(("127.0.0.1", 0), backlog=size) as listener:
        for rank in range(size):
            if not os.fork():
                rank_main(rank, size, listener)
    if any([os.wait()[1] for _ in range(size)]):  # noqa: C419
        sys.exit("a rank failed")
print((time.perf_counter() - began) / count)
