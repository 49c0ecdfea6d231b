"""A small training job for CPU ranks. Each argument adds something for which `vet` makes more runs."""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

features = set(sys.argv[1:])
dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(1125, 32)
labels = inputs[:, :4].argmax(1)
training, held_out = TensorDataset(inputs[:1024], labels[:1024]), TensorDataset(inputs[1024:], labels[1024:])
loader = DataLoader(training, 16, sampler=DistributedSampler(training))
net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 4))
if "fsdp" in features:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net)
else:
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader))
start = 0
if os.path.exists("state.pt"):
    weights, moments, schedule, start = torch.load("state.pt")
    net.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    scheduler.load_state_dict(schedule)

for epoch in range(start, 3):
    loader.sampler.set_epoch(epoch)
    for rows, targets in loader:
        loss = torch.nn.functional.cross_entropy((net if "bypassing" in features else model)(rows), targets)
        (loss / 2 if "dividing" in features else loss).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if "evaluating" in features:
        batches = DataLoader(held_out, 16, sampler=DistributedSampler(held_out, shuffle=False))
        hits = torch.cat([net(rows).argmax(1) == targets for rows, targets in batches]).float()
        dist.all_reduce(hits)
        print(f"accuracy {hits.mean() / dist.get_world_size():.4f}")
    if "saving" in features and dist.get_rank() == 0:
        torch.save((net.state_dict(), optimizer.state_dict(), scheduler.state_dict(), epoch + 1), "state.pt")
dist.barrier()
dist.destroy_process_group()
