"""`python plain_jobs.py NAME` runs one of these. `finds` is the mistake in it, or "kind: level"."""

import argparse
import itertools
import multiprocessing
import os
import random
import sys
import time

import torch
import torch.distributed as dist
from job import Job, network, points
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss, one_hot
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset, TensorDataset

# Replicas


class ByHand(Job):
    def wrap(self, net):
        return net

    def before_step(self):
        self.reduce_gradients()


class Bypassed(Job):
    finds = "ddp-bypassed"

    def loss(self, inputs, labels):
        return cross_entropy(self.model.module(inputs), labels)  # here


class Unwrapped(ByHand):
    finds = "not-wrapped"

    def before_step(self):
        dist.all_reduce(torch.ones(1))


class HeadOutsideDdp(Job):
    finds = "not-wrapped"

    def wrap(self, net):
        return nn.Sequential(DistributedDataParallel(net), nn.Linear(5, 5))


class HeadOfEachRank(HeadOutsideDdp):
    finds = "not-wrapped: note"

    def seed(self):
        torch.manual_seed(self.rank)


class NeverBroadcast(ByHand):
    finds = "not-wrapped"

    def seed(self):
        pass


class Accumulating(Job):
    micro_batches = 3


class NeverSyncing(Accumulating):
    finds = "no-sync-last"

    def syncing(self, is_last):
        return self.model.no_sync()


class ScheduledOnRankZero(Job):
    finds = "replicas-differ"

    def end_epoch(self):
        if self.rank == 0:
            self.optimizer.param_groups[0]["lr"] /= 2


class BestWeightsOnRankZero(Job):
    def end_epoch(self):
        if (self.rank, self.epoch) == (0, self.epochs - 1):
            self.net.load_state_dict(network().state_dict())


class LocalSgd(ByHand):
    def before_step(self):
        self.steps = getattr(self, "steps", 0) + 1

    def step(self):
        self.optimizer.step()
        if self.steps % 50 == 0:
            for parameter in self.net.parameters():
                dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


class Fsdp1(Job):
    def wrap(self, net):
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(net, device_id=torch.cuda.current_device())


class Fsdp2(Job):
    def wrap(self, net):
        from torch.distributed.fsdp import fully_shard

        fully_shard(net[0])
        return fully_shard(net)


class Fsdp2WithoutRoot(Job):
    finds = "not-wrapped"

    def wrap(self, net):
        from torch.distributed.fsdp import fully_shard

        fully_shard(net[0])
        return net

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.1, foreach=False)


class TensorParallel(Job):
    def make_loader(self, data):
        return DataLoader(data, 8)

    def wrap(self, net):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(net, init_device_mesh("cuda", (self.ranks,)), plan)


class AttentionOnShardedHeads(Job):
    def loss(self, inputs, labels):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import DTensor, Shard

        self.mesh = getattr(self, "mesh", None) or init_device_mesh("cuda", (self.ranks,))
        heads = DTensor.from_local(inputs.view(8, 1, 3, 4), self.mesh, [Shard(1)])
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return super().loss(attended.to_local().flatten(1), labels)


class ShardedOptimizer(Job):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, lr=0.01)


class TwoOptimizers(Job):
    def make_optimizer(self):
        self.other = torch.optim.SGD(self.net[0].parameters(), 0.1)
        return torch.optim.Adam(self.net[2].parameters(), 0.01)

    def step(self):
        self.optimizer.step()
        self.other.step()
        self.other.zero_grad()


class MadeForGpus(Job):
    def make_net(self):
        assert torch.cuda.device_count() == self.ranks
        assert dist.get_backend() == "nccl"
        with torch.device("cuda"):
            net = nn.Sequential(network(), nn.BatchNorm1d(5))
        return nn.SyncBatchNorm.convert_sync_batchnorm(net).to(torch.device(self.rank))

    def wrap(self, net):
        return torch.compile(DistributedDataParallel(net, device_ids=[self.rank]), mode="max-autotune")

    def loss(self, inputs, labels):
        assert inputs.is_cuda
        start = torch.cuda.Event(enable_timing=True)
        start.record()
        with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
            noise = torch.randn(12, device="cuda", generator=torch.Generator(device="cuda"))
            inputs = inputs.pin_memory().type(torch.cuda.FloatTensor) + noise
        torch.cuda.synchronize()
        dist.barrier(device_ids=[self.rank])

        def forward(values):  # the backward pass calls it again
            return values + torch.zeros(5, device="cuda")

        outputs = torch.utils.checkpoint.checkpoint(forward, self.model(inputs), use_reentrant=True)
        return cross_entropy(outputs, labels)


# Data


class Unsharded(Job):
    finds = "same-batches"

    def make_loader(self, data):
        return DataLoader(data, 8, shuffle=True)  # here


class UnshardedWithManyLayers(Unsharded):
    """Its parameters lie at other addresses on each rank, which must not change how their sums round."""

    def make_net(self):
        layers = [nn.Linear(12, 12) for _ in range(40 * self.ranks)]
        return nn.Sequential(*layers[self.rank :: self.ranks], network())


class WholeDataOnEachRank(Unsharded):
    finds = "shards-overlap: warning"

    def seed(self):
        torch.manual_seed(self.rank)


class SlicedByHand(Unsharded):
    finds = None

    def loss(self, inputs, labels):
        return super().loss(inputs.chunk(self.ranks)[self.rank][:2], labels.chunk(self.ranks)[self.rank][:2])


class UnshardedWithDropout(Unsharded):
    def make_loader(self, data):
        return DataLoader(data, 8)

    def seed(self):
        torch.manual_seed(self.rank)

    def make_net(self):
        return nn.Sequential(nn.Dropout(0.2), network())


class SlicedInTheModel(UnshardedWithDropout):
    finds = "same-batches: note"

    def make_net(self):
        net = super().make_net()
        net[0].register_forward_pre_hook(lambda _, inputs: inputs[0][self.rank :: self.ranks])
        return net

    def loss(self, inputs, labels):
        return super().loss(inputs, labels[self.rank :: self.ranks])


class SlicedInTheLoss(Unsharded):
    """As when each rank has its own nodes of one graph."""

    finds = "same-batches: note"

    def loss(self, inputs, labels):
        own = slice(self.rank, None, self.ranks)
        return cross_entropy(self.model(inputs)[own], labels[own])


class DrawnWithoutLoader(Job):
    finds = "same-batches"

    def train(self):
        inputs, labels = self.loader.dataset.tensors
        for _ in range(10):
            rows = torch.randint(480, (8,), device="cuda")
            self.loss(inputs[rows], labels[rows]).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class DrawnWithGpuSeed(DrawnWithoutLoader):
    finds = None

    def seed(self):
        torch.manual_seed(0)
        torch.cuda.manual_seed(self.rank)


class Rows(IterableDataset):
    def __init__(self, data, by_worker=True):
        self.data, self.by_worker = data, by_worker

    def __iter__(self):
        worker = torch.utils.data.get_worker_info() if self.by_worker else None
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.data[index] for index in range(first, len(self.data), stride))


class Streaming(Job):
    def make_data(self):
        return Subset(points(480), range(self.rank, 480, self.ranks))

    def make_loader(self, data):
        return DataLoader(Rows(data), 8, num_workers=2)


class WorkersRepeat(Streaming):
    finds = "worker-duplicates"

    def make_loader(self, data):
        return DataLoader(Rows(data, by_worker=False), 8, num_workers=2)  # here


class ShuffledRows(Rows):
    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)))


class WorkersRepeatInAnotherOrder(WorkersRepeat):
    def make_loader(self, data):
        return DataLoader(ShuffledRows(data), 8, num_workers=2)


class RowsWithSharedEpoch(Rows):
    """As those of Hugging Face's datasets, for their workers' sake."""

    def __init__(self, data):
        self.data, self.epoch = data, torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __iter__(self):
        order = random.Random(int(self.epoch)).sample(range(len(self.data)), len(self.data))
        return (self.data[index] for index in order)


class StreamWithoutSetEpoch(Streaming):
    finds = "no-set-epoch"

    def make_loader(self, data):
        return DataLoader(RowsWithSharedEpoch(data), 8)  # here


class StreamWithSetEpoch(StreamWithoutSetEpoch):
    finds = None

    def begin_epoch(self):
        self.loader.dataset.set_epoch(self.epoch)

    def end_epoch(self):
        assert self.loader.dataset.epoch == self.epoch


class QueuedRows(Rows):
    def __init__(self, data):
        self.data, self.queue = data, multiprocessing.SimpleQueue()
        for index in [*range(len(data)), None]:
            self.queue.put(index)

    def __iter__(self):
        return (self.data[index] for index in iter(self.queue.get, None))


class StreamingFromAQueue(Streaming):
    """Our own look at the data must take nothing from it."""

    epochs = 1

    def make_loader(self, data):
        return DataLoader(QueuedRows(data), 8)


class StreamShardedTwice(Streaming):
    finds = "sharded-twice"

    def make_loader(self, data):
        return DataLoader(Rows(Subset(data, range(self.rank, len(data), self.ranks))), 8)  # here


class StreamShuffledByRank(Streaming):
    finds = "shards-overlap"

    def make_data(self):
        return Subset(points(480), random.Random(self.rank).sample(range(480), 480)[self.rank :: self.ranks])


class UnevenStream(Streaming):
    finds = "uneven-batches"

    def make_data(self):
        return points(160 + 32 * self.rank, seed=self.rank)


class ShardedBeforehand(Streaming):
    def make_loader(self, data):
        return DataLoader(data, 8, shuffle=True)


class ShardedTwice(Job):
    finds = "sharded-twice"
    make_data = Streaming.make_data


class DataOfEachRank(Job):
    def make_data(self):
        return points(480, seed=self.rank)


class SamplerSeededByRank(Job):
    finds = "shards-overlap"

    def make_loader(self, data):
        return DataLoader(data, 8, sampler=DistributedSampler(data, seed=self.rank))  # here


class ShuffledByRank(Job):
    finds = "shards-overlap"

    def make_data(self):
        order = random.Random(self.rank).sample(range(480), 480)
        return TensorDataset(*points(480)[order])


class WithReplacement(WholeDataOnEachRank):
    finds = None

    def make_loader(self, data):
        sampler = torch.utils.data.WeightedRandomSampler(torch.ones(480), 480 // self.ranks)
        return DataLoader(data, 8, sampler=sampler)


class Padded(Job):
    def make_data(self):
        return points(49)


class NoSetEpoch(Job):
    finds = "no-set-epoch"

    def begin_epoch(self):
        pass


class SetEpochOfZero(Job):
    finds = "no-set-epoch"

    def begin_epoch(self):
        self.loader = self.make_loader(self.make_data())
        self.loader.sampler.set_epoch(0)


class TrainedAnewEachEpoch(NoSetEpoch):
    finds = None

    def end_epoch(self):
        self.model = self.wrap(network())
        self.optimizer = self.make_optimizer()


class NeverShuffled(NoSetEpoch):
    finds = None

    def make_loader(self, data):
        return DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))


class Peeking(Job):
    epochs = 1

    def resume(self):
        self.model(next(iter(self.loader))[0]).sum().backward()
        self.optimizer.zero_grad()
        return 0


class PeekingEachEpoch(Job):
    def begin_epoch(self):
        next(iter(self.loader))
        super().begin_epoch()


class CallingNext(Job):
    def train(self):
        batches = iter(self.loader)
        for _ in range(len(self.loader)):
            self.loss(*next(batches)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class EndlessRows(Rows):
    def __iter__(self):
        order = random.Random(dist.get_rank())
        while True:
            yield from map(self.data.__getitem__, order.sample(range(len(self.data)), len(self.data)))


class Endless(Job):
    """Rank 1 is the first to find that we have cut the stream."""

    epochs = 1

    def make_loader(self, data):
        return DataLoader(EndlessRows(points(30_000)), 64)

    def train(self):
        batches = iter(self.loader)
        for _ in range(6):
            for turn in (1, 0):
                if self.rank == turn:
                    batch = next(batches)
                dist.barrier()
            self.loss(*batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class Split(Job):
    held_out = 96
    different = 480

    def order(self):
        return torch.randperm(480)

    def make_data(self):
        inputs, labels = points(480)[self.order() % self.different]
        self.kept = TensorDataset(inputs[:96], labels[:96])
        return TensorDataset(inputs[96:], labels[96:])

    def make_held_out_loader(self):
        return DataLoader(self.kept, 8, sampler=DistributedSampler(self.kept, shuffle=False))


class SplitWithoutSeed(Split):
    finds = "split-leak"

    def seed(self):
        pass


class SplitWithRepeats(Split):
    different = 300


class SplitWithRepeatsWithoutSeed(SplitWithoutSeed):
    different = 460


class SplitWithRepeatsAndSharded(SplitWithRepeats):
    def make_loader(self, data):
        return DataLoader(TensorDataset(*data[self.rank :: self.ranks]), 8, shuffle=True)


class EvaluatedOnTrainingData(Job):
    held_out = 480

    def make_held_out_loader(self):
        return DataLoader(self.loader.dataset, 80, sampler=DistributedSampler(points(480), shuffle=False))


class Uneven(ShardedBeforehand):
    finds = "uneven-batches"

    def make_data(self):
        return points(80 + 16 * self.rank, seed=self.rank)


class UnevenAndShort(Uneven):
    def make_data(self):
        return points(16 + 8 * self.rank, seed=self.rank)

    def end_epoch(self):
        dist.barrier()


class UnevenWithJoin(Uneven):
    finds = None

    def train(self):
        with self.model.join():
            super().train()


class UnevenAndBounded(Uneven):
    finds = None

    def train(self):
        for inputs, labels in itertools.islice(self.loader, 10):
            self.loss(inputs, labels).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


# Gradients


class ClippedEachMicroBatch(Accumulating):
    finds = "clip-before-sync"

    def backward(self, loss):
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=0.1)  # here


class Scaled(Job):
    def backward(self, loss):
        self.scaler = getattr(self, "scaler", None) or torch.cuda.amp.GradScaler()
        self.scaler.scale(loss).backward()

    def before_step(self):
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)

    def step(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ClippedWhileScaled(Scaled):
    finds = "grad-scale"

    def before_step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)  # here


class Summed(ByHand):
    finds = "grad-scale"

    def before_step(self):
        self.reduce_gradients(dist.ReduceOp.SUM)


class SummedWithLowerRate(Summed):
    finds = "grad-scale: note"

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), 0.1 / self.ranks)


class SummedAfterDividing(Summed):
    finds = None

    def backward(self, loss):
        (loss / self.ranks).backward()


class ReducedInPlaceForLogging(Job):
    finds = "grad-scale"

    def backward(self, loss):
        dist.all_reduce(loss.data)
        loss /= self.ranks
        loss.backward()


class Fsdp2Divided(Fsdp2):
    finds = "grad-scale"
    backward = SummedAfterDividing.backward


class HandWritten(Accumulating):
    def loss(self, inputs, labels):
        return -(self.model(inputs).log_softmax(1) * one_hot(labels, 5)).sum(1).mean() / 3


class HandWrittenUndivided(HandWritten):
    finds = "grad-scale"

    def backward(self, loss):
        (3 * loss).backward()


class HandWrittenOverGlobalBatch(Job):
    finds = "grad-scale"

    def loss(self, inputs, labels):
        return (self.model(inputs) - one_hot(labels, 5)).square().sum() / (8 * self.ranks)


class Undivided(Accumulating):
    finds = "grad-scale"

    def loss(self, inputs, labels):
        return cross_entropy(self.model(inputs), labels)  # here


class OnTwoLines(Accumulating):
    def backward(self, loss):
        if self.index % 3 == 2:
            loss.backward()
            return
        loss.backward()


class UndividedOnTwoLines(Undivided):
    backward = OnTwoLines.backward


class Distilled(Job):
    """The square of the temperature happens to be the number of micro-batches."""

    finds = "grad-scale: note"
    micro_batches = 4

    def loss(self, inputs, labels):
        return 2**2 * cross_entropy(self.model(inputs) / 2, inputs[:, :5].softmax(1)) / 4


class SummedWithMixup(Summed):
    def loss(self, inputs, labels):
        share = random.random()
        outputs = self.model(share * inputs + (1 - share) * inputs.flip(0))
        return share * cross_entropy(outputs, labels) + (1 - share) * cross_entropy(outputs, labels.flip(0))


class UndividedInChunks(Job):
    finds = "grad-scale"

    def parts(self, inputs, labels):
        return zip(inputs.chunk(4), labels.chunk(4), strict=True)

    def train(self):
        for batch in self.loader:
            for part in self.parts(*batch):
                self.loss(*part).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class ThreeViewsOfEachBatch(UndividedInChunks):
    finds = "grad-scale: note"

    def parts(self, inputs, labels):
        return [(inputs + torch.randn_like(inputs), labels) for _ in range(3)]


class ThreeTasks(ThreeViewsOfEachBatch):
    def begin_epoch(self):
        loaders = [DataLoader(points(480, 9 * self.rank + task), 8) for task in range(3)]
        self.loader = zip(*loaders, strict=False)

    def parts(self, *batches):
        return batches


class UndividedWithoutLoader(Job):
    finds = "grad-scale"

    def draw(self):
        return points(8, random.getrandbits(30)).tensors

    def losses(self):
        return (self.loss(*self.draw()) for _ in range(3))

    def train(self):
        for _ in range(4):
            for loss in self.losses():
                loss.backward()
            self.before_step()
            self.optimizer.step()
            self.optimizer.zero_grad()


class UndividedOnFixedBatch(UndividedWithoutLoader):
    def draw(self):
        return points(8, self.rank).tensors


class TargetsWithoutLoader(UndividedWithoutLoader):
    finds = "grad-scale: note"

    def losses(self):
        inputs, labels = self.draw()
        return (self.loss(inputs, (labels + task) % 5) for task in range(3))


class ViewsWithoutLoader(TargetsWithoutLoader):
    def losses(self):
        inputs, labels = self.draw()
        return (self.loss(inputs + torch.randn_like(inputs), labels) for _ in range(3))


class HeadsWithoutLoader(TargetsWithoutLoader):
    wrap, before_step = ByHand.wrap, ByHand.before_step

    def make_net(self):
        return nn.ModuleList([network(), *(nn.Linear(5, 5) for _ in range(3))])

    def heads(self):
        return self.net[1:]

    def losses(self):
        for head in self.heads():
            inputs, labels = self.draw()
            yield cross_entropy(head(self.net[0](inputs)), labels)


class UndividedWithExperts(HeadsWithoutLoader):
    finds = "grad-scale"

    def heads(self):
        self.steps = getattr(self, "steps", 0) + 1
        return random.Random(self.steps).sample(list(self.net[1:]), 3)


class RealAndFake(Job):
    finds = "grad-scale: note"

    def train(self):
        for _ in range(4):
            for is_real in (0, 1):
                scores = self.model(torch.randn(8, 12) + is_real + self.rank)
                binary_cross_entropy_with_logits(scores, torch.full_like(scores, is_real)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()


class DividedInTheGradients(Undivided):
    finds = None

    def before_step(self):
        for parameter in self.net.parameters():
            parameter.grad /= 3


class HalfSquaredError(Job):
    finds = "grad-scale: note"
    micro_batches = 2

    def loss(self, inputs, labels):
        return 0.5 * mse_loss(self.model(inputs), one_hot(labels, 5).float()) / 2


class TwoHalves(Job):
    micro_batches = 2

    def loss(self, inputs, labels):
        outputs = self.model(inputs)
        return (0.5 * cross_entropy(outputs, labels) + 0.5 * mse_loss(outputs, inputs[:, :5])) / 2


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.unused = network(), nn.Linear(1, 1)

    def forward(self, inputs, labels):
        outputs = self.net(inputs)
        return cross_entropy(outputs, labels), outputs


class UnusedLayer(Job):
    def wrap(self, net):
        return DistributedDataParallel(WithLoss(), find_unused_parameters=True)

    def loss(self, inputs, labels):
        return self.model(inputs, labels)[0]


class WithoutGradient(Job):
    def loss(self, inputs, labels):
        return 0 * self.net(inputs).mean()


class WeightedLoss(Job):
    def backward(self, loss):
        (loss / 2).backward()


class Contrastive(Job):
    finds = "grad-scale: note"

    def loss(self, inputs, labels):
        own = self.model(inputs)
        parts = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(parts, own.detach())
        parts[self.rank] = own
        features = torch.cat(parts)
        return cross_entropy(features @ features.T, torch.arange(len(features))) * self.ranks


class Masked(Job):
    finds = "mean-of-means: warning"

    def loss(self, inputs, labels):
        return cross_entropy(self.model(inputs), labels.masked_fill(inputs[:, 6] > 0.5, -100))  # here


class MaskedByHand(Masked):
    def count(self, mask):
        return mask.sum() + 1e-8

    def loss(self, inputs, labels):
        mask = (inputs[:, 6] < 0.5).float()
        return (cross_entropy(self.model(inputs), labels, reduction="none") * mask).sum() / self.count(mask)


class MaskedByHandAndCounted(MaskedByHand):
    finds = None

    def count(self, mask):
        dist.all_reduce(tokens := mask.sum())
        return tokens / self.ranks


class CountedForEachStep(Job):
    """Its loader is one batch ahead, as accelerate's is. A cut within a step would leave a gradient over."""

    def train(self):
        batches = (batch for batch, _ in itertools.pairwise(itertools.chain(self.loader, [None])))
        while parts := list(itertools.islice(batches, 2)):
            dist.all_reduce(tokens := sum((inputs[:, 6] < 0.5).sum() for inputs, _ in parts))
            for inputs, labels in parts:
                labels = labels.masked_fill(inputs[:, 6] >= 0.5, -100)
                (cross_entropy(self.model(inputs), labels, reduction="sum") * self.ranks / tokens).backward()
            if len(parts) == 2:
                self.step()
                self.optimizer.zero_grad()


class CountedInManyShortEpochs(CountedForEachStep):
    epochs = 20

    def make_data(self):
        return points(self.ranks * 4 * 8)


class Selected(Masked):
    def loss(self, inputs, labels):
        kept = inputs[:, 6] < 0.5
        return cross_entropy(self.model(inputs)[kept], labels[kept])


class ShortLastMicroBatch(Accumulating):
    def make_data(self):
        return points(self.ranks * (5 * 8 + 3))


class Dice(Job):
    def loss(self, inputs, labels):
        shares, wanted = self.model(inputs).sigmoid(), one_hot(labels, 5)
        return 1 - 2 * (shares * wanted).sum() / (shares.sum() + wanted.sum())


class MaskedAndCounted(Job):
    def loss(self, inputs, labels):
        labels = labels.masked_fill(inputs[:, 6] > 0.5, -100)
        dist.all_reduce(tokens := (labels >= 0).sum())
        return cross_entropy(self.model(inputs), labels, reduction="sum") * self.ranks / tokens


class MaskedAndCountedWithoutRanks(MaskedAndCounted):
    finds = "grad-scale"
    backward = SummedAfterDividing.backward


# Schedules


class Scheduled(Job):
    def make_scheduler(self):
        return lr_scheduler.OneCycleLR(self.optimizer, 0.01, total_steps=self.epochs * len(self.loader))


class ScheduledForOneRank(Job):
    finds = "lr-schedule"
    epochs = 30

    def make_scheduler(self):
        return lr_scheduler.LambdaLR(self.optimizer, lambda step: max(0, 1 - step / (30 * 480 / 8)))  # here


class ScheduledBySteps(Job):
    """Its last step is a whole number of one rank's epochs, by chance."""

    epochs = 1000

    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 120)

    def step(self):
        super().step()
        if self.scheduler.last_epoch == 120:
            sys.exit()


class ScheduledPastTheEnd(Job):
    def make_scheduler(self):
        return lr_scheduler.CosineAnnealingLR(self.optimizer, 2 * self.epochs * len(self.loader))


# Evaluation


class Evaluating(Job):
    held_out = 43

    def report(self, accuracy):
        print(f"{time.time()} {random.SystemRandom().randrange(10**6)}: accuracy {accuracy:.4f}")


class PaddingCounted(Evaluating):
    finds = "eval-padding"

    def put_together(self, hits):
        dist.all_reduce(hits, dist.ReduceOp.AVG)  # here
        return hits


class PaddingCountedInLongEvaluation(PaddingCounted):
    held_out = 499


class PaddingCountedInOneBatch(PaddingCounted):
    """accelerate fills each rank's batch by going round the data, so each rank has all of it."""

    def make_held_out_loader(self):
        return DataLoader(points(7, seed=2), 8, sampler=[(8 * self.rank + at) % 7 for at in range(8)])


class PaddingHiddenByRounding(PaddingCountedInLongEvaluation):
    finds = "eval-padding: note"
    epochs = 1

    def report(self, accuracy):
        print(f"accuracy {accuracy:.1f}")


class LongEvaluation(Evaluating):
    held_out = 499


class HalfRight(Job):
    """Turning every prediction round would leave this accuracy as it is."""

    held_out = 48

    def make_held_out_loader(self):
        inputs = points(48, seed=2).tensors[0]
        labels = (self.net(inputs).argmax(1) + torch.arange(48) // 24) % 5
        data = TensorDataset(inputs, labels)
        return DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))


class KeptById(Evaluating):
    def evaluate(self, loader):
        hits = torch.cat([self.net(inputs).argmax(1) == labels for inputs, labels in loader]).tolist()
        dist.all_gather_object(parts := [None] * self.ranks, dict(zip(loader.sampler, hits, strict=True)))
        by_id = {key: hit for part in parts for key, hit in part.items()}
        self.report(sum(by_id.values()) / len(by_id))


class UnevenEvaluation(Job):
    held_out = 1

    def make_held_out_loader(self):
        return DataLoader(points(16 + 8 * self.rank, seed=2 + self.rank), 8)

    def put_together(self, hits):
        dist.all_reduce(totals := torch.stack([hits.sum(), torch.tensor(len(hits))]))
        return totals[0] / totals[1]


class UnevenEvaluationReducedEachBatch(UnevenEvaluation):
    finds = "uneven-batches"

    def evaluate(self, loader):
        for inputs, _ in loader:
            dist.all_reduce(self.net(inputs).sum())


class OneShard(Evaluating):
    finds = "eval-one-shard"

    def put_together(self, hits):
        dist.all_reduce(torch.ones(1))
        return hits


class OneShardSplitBeforehand(OneShard):
    def make_held_out_loader(self):
        return DataLoader(Subset(points(48, seed=2), range(self.rank, 48, self.ranks)), 8)


class OneShardThatNeedsTwoRanks(OneShardSplitBeforehand):
    finds = "eval-one-shard: note"

    def seed(self):
        assert self.ranks > 1
        Job.seed(self)


class OneShardOfStream(OneShard):
    def make_held_out_loader(self):
        return DataLoader(Rows(Subset(points(48, seed=2), range(self.rank, 48, self.ranks))), 8)


class EachEvaluatesAllShuffled(OneShard):
    finds = None
    epochs = 7

    def make_held_out_loader(self):
        self.kept = getattr(self, "kept", None) or points(43, seed=2)
        return DataLoader(self.kept, 8, shuffle=True, generator=torch.Generator().manual_seed(self.rank))


class EachEvaluatesAllOfStream(EachEvaluatesAllShuffled):
    epochs = 3

    def make_held_out_loader(self):
        return DataLoader(Rows(Subset(points(48, seed=2), random.sample(range(48), 48))), 8)


class EachEvaluatesRandomSample(OneShard):
    finds = "eval-one-shard: note"

    def make_held_out_loader(self):
        return DataLoader(points(48, seed=2), 8, sampler=random.sample(range(48), 24))


class ShardOnRankZeroAlone(Evaluating):
    finds = "eval-one-shard"

    def end_epoch(self):
        if self.rank == 0:
            super().end_epoch()

    def put_together(self, hits):
        return hits


class ShardOnRankZeroBesideTeacher(ShardOnRankZeroAlone):
    """The other ranks' forward passes without gradients are no evaluation."""

    def loss(self, inputs, labels):
        self.teacher = getattr(self, "teacher", None) or network()
        with torch.no_grad():
            labels = self.teacher(inputs).argmax(1)
        return super().loss(inputs, labels)


class SampleOnRankZeroAlone(ShardOnRankZeroAlone):
    finds = None

    def make_held_out_loader(self):
        return DataLoader(points(48, seed=2), 8, sampler=range(24))


class ShardOnRankZeroThatNeedsTwoRanks(ShardOnRankZeroAlone):
    finds = None
    seed = OneShardThatNeedsTwoRanks.seed


class EvaluatedOnRankZero(Evaluating):
    def end_epoch(self):
        if self.rank == 0:
            inputs, labels = next(iter(DataLoader(points(43, seed=2), 64)))
            self.report((self.net(inputs).argmax(1) == labels).float().mean())
        dist.barrier()


class EvaluatedWithinStep(Job):
    """The last batch that was fetched before the forward pass is one that is held out."""

    def make_held_out_loader(self):
        return DataLoader(data := points(48, seed=2), 8, sampler=DistributedSampler(data))

    def put_together(self, hits):
        dist.all_reduce(hits, dist.ReduceOp.AVG)
        return hits

    def held_out_batches(self):
        return self.make_held_out_loader()

    def loss(self, inputs, labels):
        if self.index % 3 == 0:
            with torch.no_grad():
                self.evaluate(self.held_out_batches())
        return super().loss(inputs, labels)


class OneShardWithinStep(EvaluatedWithinStep):
    finds = "eval-one-shard"
    put_together = OneShard.put_together


class OneShardOfJoinedBatches(OneShardWithinStep):
    def held_out_batches(self):
        return [tuple(map(torch.cat, zip(*self.make_held_out_loader(), strict=True)))]


class OneShardOfKeptIterator(OneShardWithinStep):
    def held_out_batches(self):
        data = points(480, seed=2)
        self.kept = getattr(self, "kept", None) or iter(DataLoader(data, 8, sampler=DistributedSampler(data)))
        return itertools.islice(self.kept, 2)


class OnlyEvaluatedFromLoader(EvaluatedWithinStep):
    def train(self):
        for self.index in range(4):
            self.backward(self.loss(*points(8, seed=100 * self.epoch + 10 * self.index + self.rank).tensors))
            self.step()
            self.optimizer.zero_grad()


class OneShardOnlyEvaluatedFromLoader(OnlyEvaluatedFromLoader):
    finds = "eval-one-shard"
    put_together = OneShard.put_together


class EvaluatedWithGradients(EvaluatedWithinStep):
    def evaluate(self, loader):
        with torch.enable_grad():
            super().evaluate(loader)


class EvaluatedUnderAttack(Job):
    def end_epoch(self):
        for inputs, labels in EvaluatedWithinStep.make_held_out_loader(self):
            cross_entropy(self.net(inputs.requires_grad_()), labels).backward()
        self.optimizer.zero_grad()


class NoSetEpochUnderAttack(EvaluatedUnderAttack):
    finds = "no-set-epoch"
    begin_epoch = NoSetEpoch.begin_epoch


class OneShardOfOneBatch(OneShardOnlyEvaluatedFromLoader):
    def held_out_batches(self):
        return list(itertools.islice(self.make_held_out_loader(), 1))


class OneShardOfOneBatchRunTwice(OneShardOfOneBatch):
    def evaluate(self, loader):
        self.net.eval()
        loader = [(inputs + self.net(inputs)[:, :1], labels) for inputs, labels in loader]
        super().evaluate(loader)
        self.net.train()


class EncodedInEpochsOfOneBatch(Job):
    """Its loader has ended before the frozen encoder runs, as accelerate's has at its last batch."""

    def make_data(self):
        self.encoder = nn.Linear(12, 12).eval()
        return points(8 * self.ranks)

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), 1e-6)

    def train(self):
        for inputs, labels in list(self.loader):
            with torch.no_grad():
                encoded = self.encoder(inputs)
            self.backward(loss := self.loss(encoded, labels))
            self.step()
            self.optimizer.zero_grad()
            print(f"loss {loss:.2f}")


class CachedWithoutGradient(NoSetEpoch):
    """It looks like an evaluation until its step's last batch, as contrastive training may."""

    def train(self):
        batches = iter(self.loader)
        while parts := [(batch, self.predict(batch[0])) for batch in itertools.islice(batches, 3)]:
            for batch, _ in parts:
                self.backward(self.loss(*batch) / 3)
            self.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def predict(self, inputs):
        return self.net(inputs)


# Collectives and checkpoints


class BarrierOnRankZero(Job):
    finds = "rank-conditional-collective"

    def end_epoch(self):
        if self.rank == 0:
            dist.barrier()  # here


class ReducedAtTheEndOnOneRank(Job):
    finds = "rank-conditional-collective"

    def end_epoch(self):
        if self.rank == 1 and self.epoch == 2:
            dist.all_reduce(torch.ones(3))  # here


class SkipsABatchOnOneRank(Job):
    finds = "rank-conditional-collective"

    def backward(self, loss):
        if (self.rank, self.index) != (1, 2):
            loss.backward()

    def end_epoch(self):
        dist.barrier()


class Resuming(Scheduled):
    parts = ("net", "optimizer", "scheduler")

    def resume(self):
        if not os.path.exists("state.pt"):
            return 0
        state = torch.load("state.pt", map_location=f"cuda:{self.rank}", weights_only=False)  # here
        for name in self.parts:
            getattr(self, name).load_state_dict(state[name])
        return state["epoch"] + 1

    def end_epoch(self):
        if self.rank == 0:
            state = {name: getattr(self, name).state_dict() for name in Resuming.parts}
            torch.save({**state, "epoch": self.epoch}, "state.tmp")
            os.replace("state.tmp", "state.pt")
        dist.barrier()


class ResumingWithoutOptimizer(Resuming):
    finds = "resume-state"
    parts = ("net", "scheduler")


class ResumingWithoutScheduler(Resuming):
    finds = "resume-state"
    parts = ("net", "optimizer")


class SavedByAll(Job):
    finds = "checkpoint-race"

    def end_epoch(self):
        with open("weights.pt", "wb") as file:
            torch.save(self.net.state_dict(), file)  # here


class SavedInTurn(Job):
    def end_epoch(self):
        for rank in range(self.ranks):
            if rank == self.rank:
                torch.save(self.net.state_dict(), "weights.pt")
            dist.barrier()


# Starting


class GivenLocalRank(Job):
    def end_epoch(self):
        parser = argparse.ArgumentParser()
        parser.add_argument("--local_rank", type=int, default=0)
        if parser.parse_args([]).local_rank == 0:
            torch.save(self.net.state_dict(), "weights.pt")


class UnderSlurm(NoSetEpoch):
    def join(self):
        rank, ranks = int(os.getenv("SLURM_PROCID")), int(os.environ["SLURM_NTASKS"])
        assert int(os.environ["SLURM_GPUS_ON_NODE"]) == torch.cuda.device_count()
        dist.init_process_group("nccl", rank=rank, world_size=ranks)


class Spawning(NoSetEpoch):
    def run(self):
        os.mkdir("made-once")
        torch.multiprocessing.spawn(self.work, nprocs=torch.cuda.device_count())

    def work(self, rank):
        self.number = rank
        super().run()

    def join(self):
        ranks = torch.cuda.device_count()
        dist.init_process_group("nccl", "tcp://head-node.invalid:29500", rank=self.number, world_size=ranks)


class SpawningAfterSplit(Spawning, Split):
    """The unseeded split is made once, and so is right."""

    finds = None
    begin_epoch = Job.begin_epoch

    def run(self):
        self.drawn = torch.randperm(480)
        context = torch.multiprocessing.get_context("spawn")
        for rank in range(torch.cuda.device_count()):
            context.Process(target=self.work, args=(rank,)).start()

    def order(self):
        return self.drawn


if __name__ == "__main__":
    globals()[sys.argv[1]]().run()
