"""What fresh ranks cost without any harness: a fork, gloo's start and one all-reduce."""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist

size, count = map(int, sys.argv[1:])
gc.freeze()
began = time.perf_counter()
for number in range(count):
    for rank in range(size):
        if not os.fork():
            store = dist.FileStore(f"store-{os.getppid()}-{number}")
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            dist.all_reduce(torch.ones(1))
            os._exit(0)
    statuses = [os.wait()[1] for _ in range(size)]
    if any(statuses):
        sys.exit("a rank failed")
print((time.perf_counter() - began) / count)
