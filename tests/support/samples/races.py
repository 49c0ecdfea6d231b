"""Tests named racy_* have a race that only the check can see. The others have none."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

pytestmark = pytest.mark.ranks(2)


def test_racy_result_used_long_after_it_came():
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    time.sleep(0.3)
    total.div_(2)
    work.wait()


def test_racy_send_buffer(rank):
    values = torch.ones(4)
    if rank == 0:
        work = dist.isend(values, 1)
        values.zero_()
        work.wait()
    else:
        dist.recv(values, 0)


def test_racy_tolist():
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    total.tolist()
    work.wait()


def test_racy_in_inference_mode():
    with torch.inference_mode():
        total = torch.ones(4)
        work = dist.all_reduce(total, async_op=True)
        total.reshape(2, 2).sum()
        work.wait()


def test_racy_in_backward():
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    work = dist.all_reduce(weight.data, async_op=True)
    loss.backward()
    work.wait()


def test_racy_batch(rank):
    mine, theirs = torch.ones(2), torch.zeros(2)
    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
    )
    works[0].wait()
    theirs.sum()
    works[1].wait()


def test_racy_never_waited():
    dist.all_reduce(torch.ones(2), async_op=True)


def test_racy_never_received(rank):
    if rank == 0:
        dist.isend(torch.ones(2), 1)


def test_racy_but_for_nccl():
    first, second = torch.ones(2), torch.ones(2)
    work = dist.all_reduce(first, async_op=True)
    dist.all_reduce(second)
    first.sum()
    work.wait()


@pytest.mark.ranks(check_races=False)
def test_turned_off():
    test_racy_tolist()


@pytest.mark.xfail(raises=KeyError, strict=True)
def test_an_exception_cuts_the_wait_off():
    total = torch.ones(2)
    dist.all_reduce(total, async_op=True)
    raise KeyError(total)


def test_other_parts_and_shapes():
    both = torch.ones(2, 4)
    work = dist.all_reduce(both[0], async_op=True)
    both[1].add_(1)
    assert both.view(-1).shape == torch.empty_like(both).flatten().shape
    work.wait()
    assert both.tolist() == [[2] * 4] * 2


def test_future():
    total = torch.ones(2)
    halved = dist.all_reduce(total, async_op=True).get_future().then(lambda done: done.value()[0] / 2)
    assert halved.wait().tolist() == [1, 1] == (total / 2).tolist()


def test_a_handle_written_in_python():
    class Handle(dist.Work):
        def get_future(self):
            return work.get_future()

    total = torch.ones(2)
    work = dist.all_reduce(total, async_op=True)
    Handle().get_future()  # for C++ to wait for, as DDP would
    dist.monitored_barrier()


def test_sharded_tensor_is_copied():
    """Its table of functions was made at import, before the check began."""
    sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4)
    assert copy.deepcopy(sharded).local_tensor().tolist() == [1, 1]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def train(module, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(steps):
        loss = module(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss.isfinite()


def hook_with_its_own_future(state, bucket):
    result, count = torch.futures.Future(), torch.ones(1)
    counted = dist.all_reduce(count, async_op=True)

    def divide(summed):
        counted.wait()
        result.set_result(summed.value()[0] / count)

    dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(divide)
    return result


@pytest.mark.parametrize("hook", [None, "allreduce", "fp16", "powerSGD", "own"])
def test_ddp(hook):
    module = nn.parallel.DistributedDataParallel(model())
    if hook == "powerSGD":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)
        module.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook == "own":
        module.register_comm_hook(None, hook_with_its_own_future)
    elif hook:
        module.register_comm_hook(
            None, getattr(default_hooks, f"{hook}{'_compress' * (hook == 'fp16')}_hook")
        )
    train(module)


def test_ddp_with_uneven_inputs(rank):
    module = nn.parallel.DistributedDataParallel(model())
    with module.join():
        train(module, steps=2 + rank)


def test_zero_redundancy_optimizer():
    module = nn.parallel.DistributedDataParallel(model())
    train(module, ZeroRedundancyOptimizer(module.parameters(), torch.optim.SGD, lr=0.1))


def test_fsdp2():
    if torch.__version__ < "2.8":
        pytest.skip("its FSDP2 does not run on CPUs")
    module, mesh = model(), init_device_mesh("cpu", (2,))
    for part in (module[0], module[2], module):
        fully_shard(part, mesh=mesh)
    train(module)


def test_dtensor():
    mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(16.0).view(4, 4)
    product = distribute_tensor(whole, mesh, [Shard(1)]) @ distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal(product.redistribute(mesh, [Replicate()], async_op=True).to_local(), whole @ whole)


def test_functional_collectives():
    assert (functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD) + 1).tolist() == [3, 3]


@pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])
def test_pipeline(schedule, rank):
    if schedule is Schedule1F1B and torch.__version__ < "2.7":
        pytest.skip("it really does drop the handles of its sends")
    layer, example = nn.Linear(8, 8), torch.ones(2, 8, requires_grad=True)
    steps = schedule(PipelineStage(layer, rank, 2, torch.device("cpu"), example), 4, nn.MSELoss())
    for _ in range(2):
        steps.step(target=torch.ones(8, 8)) if rank else steps.step(torch.ones(8, 8))
    assert layer.weight.grad.any()


def test_compile_around_futures_and_raw_access():
    @torch.compile(backend="eager")
    def mean(tensor):
        total = tensor * 2
        future = dist.all_reduce(total, async_op=True).get_future().then(lambda done: done.value()[0] / 2)
        spare = copy.deepcopy(tensor)
        spare.data = tensor + tensor.data_ptr() * 0
        return future.wait() + spare

    assert mean(torch.ones(2)).tolist() == [3, 3]


def test_compile():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=backend, fullgraph=True)
    def double_sum(tensor):
        return functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1

    other = torch.ones(2)
    work = dist.all_reduce(other, async_op=True)
    assert double_sum(torch.ones(2)).tolist() == [5, 5]
    work.wait()
    assert len(graphs) == 1
