"""A right training job, written for GPUs, in parts that `plain_jobs.py` replaces one at a time."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def points(size, seed=1):
    inputs = torch.randn(size, 12, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :5].argmax(1))


def network():
    return nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 5))


class Job:
    epochs = 3
    micro_batches = 1
    held_out = 0

    def run(self):
        self.join()
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        torch.cuda.set_device(self.rank)
        self.seed()
        self.loader = self.make_loader(self.make_data())
        self.net = self.make_net().cuda()
        self.model = self.wrap(self.net)
        self.optimizer = self.make_optimizer()
        self.scheduler = self.make_scheduler()
        for epoch in range(self.resume(), self.epochs):
            self.epoch = epoch
            self.begin_epoch()
            self.train()
            self.end_epoch()
        dist.destroy_process_group()

    def join(self):
        dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))

    def seed(self):
        torch.manual_seed(5)

    def make_data(self):
        return points(480)

    def make_loader(self, data):
        return DataLoader(data, 8, sampler=DistributedSampler(data), pin_memory=True)

    def make_net(self):
        return network()

    def wrap(self, net):
        return DistributedDataParallel(net, [self.rank])

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), 0.01)

    def make_scheduler(self):
        return None

    def resume(self):
        return 0

    def begin_epoch(self):
        if hasattr(self.loader.sampler, "set_epoch"):
            self.loader.sampler.set_epoch(self.epoch)

    def train(self):
        for index, (inputs, labels) in enumerate(self.loader):
            self.index, is_last = index, (index + 1) % self.micro_batches == 0
            with self.syncing(is_last):
                self.backward(self.loss(inputs.to(self.rank), labels.to("cuda", non_blocking=True)))
            if is_last:
                self.before_step()
                self.step()
                self.optimizer.zero_grad()

    def syncing(self, is_last):
        return contextlib.nullcontext() if is_last else self.model.no_sync()

    def loss(self, inputs, labels):
        return cross_entropy(self.model(inputs), labels) / self.micro_batches

    def backward(self, loss):
        loss.backward()

    def before_step(self):
        pass

    def step(self):
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    def end_epoch(self):
        if self.held_out:
            with torch.no_grad():
                self.evaluate(self.make_held_out_loader())

    def make_held_out_loader(self):
        data = points(self.held_out, seed=2)
        return DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))

    def evaluate(self, loader):
        hits = torch.cat([self.net(inputs).argmax(1) == labels for inputs, labels in loader]).float()
        self.report(self.put_together(hits).mean())

    def put_together(self, hits):
        parts = [torch.empty_like(hits) for _ in range(self.ranks)]
        dist.all_gather(parts, hits)
        return torch.stack(parts, 1).flatten()[: self.held_out]

    def report(self, accuracy):
        if self.rank == 0:
            print(f"epoch {self.epoch}: accuracy {accuracy:.4f}")

    def reduce_gradients(self, op=dist.ReduceOp.AVG):
        for parameter in self.net.parameters():
            dist.all_reduce(parameter.grad, op)
