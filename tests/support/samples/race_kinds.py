"""Ways to use a tensor, to wait and to call. Each opens with the race that it has, or with "sound"."""

import concurrent.futures
import copy
import ctypes
import io
import pickle
import queue
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager
from torch.futures import Future, collect_all, wait_all
from torch.nn.functional import embedding, embedding_bag

pytestmark = [pytest.mark.ranks(2, shared=True), pytest.mark.filterwarnings("ignore::FutureWarning")]
NAMES = {
    **{module.__name__: module for module in (copy, ctypes, io, pickle, queue, threading, time, torch)},
    **{each.__name__: each for each in (Future, collect_all, wait_all, embedding, embedding_bag)},
    "PythonFuture": concurrent.futures.Future,
    "coalescing": _coalescing_manager,
    "dist": dist,
}


def each_of(lines):
    return pytest.mark.parametrize("line", lines, ids=lines)


def run(line, **names):
    exec(line.partition(": ")[2].replace(" / ", "\n"), NAMES | names)


def let_it_end(work):
    """In truth, so that only the check can tell a race, and freeing crashes nothing."""
    is_completed = vars(dist.Work)["is_completed"]._method
    while not is_completed(work):
        time.sleep(0.001)


# Each is tried on the row that is in flight, and on another.
OF_A_ROW = [
    "read: torch.save(table[ROW], io.BytesIO())",
    "read: pickle.dumps({'weight': torch.nn.Parameter(table[ROW])})",
    "read: copy.deepcopy([table[3], table[ROW]])",
    "read: ctypes.string_at(table[ROW].data_ptr(), 4)",
    "read: table[[ROW, 3]]",
    "read: table[torch.arange(4) == ROW]",
    "read: table.T[:, [ROW - 4]]",
    "read: table.view(torch.uint8)[[ROW], [15]]",
    "read: table.index_select(0, torch.tensor([ROW], dtype=torch.int32))",
    "read: table.gather(0, torch.tensor([[3, ROW]]))",
    "read: table.take(torch.tensor(4 * ROW))",
    "read: table.masked_select(torch.arange(4)[:, None] == ROW)",
    "read: embedding(torch.tensor([[ROW]]), table)",
    "read: embedding_bag(torch.tensor([[ROW, 3]]), table)",
    "read: with torch.inference_mode(): table.take_along_dim(torch.tensor([[ROW]]), 0)",
    "read: torch.ones(1, 4)[[0]] = table[ROW]",
    "wrote: table[[ROW]] = 0",
    "wrote: table[torch.arange(4) == ROW] = 0",
    "wrote: table.index_add_(0, torch.tensor([ROW]), torch.ones(1, 4))",
    "wrote: table.index_copy_(0, torch.tensor([ROW]), torch.ones(1, 4))",
    "wrote: table.scatter_(0, torch.tensor([[ROW]]), 0)",
    "wrote: table.masked_fill_(torch.arange(4)[:, None] == ROW, 0)",
]
USES = [
    *(line.replace("ROW", "1") for line in OF_A_ROW),
    *("sound: " + line.partition(": ")[2].replace("ROW", "2") for line in OF_A_ROW),
    "read: table.index_select(1, torch.tensor([2]))",
    "read: table.index_fill(0, torch.tensor([2]), 0)",
    "read: torch.save(table.untyped_storage(), io.BytesIO())",
    "sound: copy.copy(row)",
    "freed: table.untyped_storage().resize_(0)",
    "freed: table.resize_(100)",
    "freed: row.resize_(0)",
    "freed: row.set_()",
    "freed: row.data = torch.empty(0)",
    "sound: row.data = row.data",
    "sound: table.data = torch.empty(0)",
    "sound: table.set_()",
    "sound: torch.empty(0).set_(row).data = row",
    "sound: assert row.data_ptr() > table.data_ptr()",
    "sound: table[[]]",
]


@each_of(USES)
def test_kind_of_use(line):
    table = torch.ones(4, 4)
    row = table[1]
    work = dist.all_reduce(row, async_op=True)
    let_it_end(work)
    run(line, table=table, row=row)
    work.wait()


# Each is tried with the use after it, and with the use in the place of `...` too.
WAITS = [
    "f = work.get_future() / ... / f.wait()",
    "f = work.get_future() / ... / work.wait()",
    "f = work.get_future().then(lambda f: f.wait()[0].div_(2)).then(id) / ... / f.wait()",
    "f = [work.get_future()] / ... / wait_all(f)",
    "f = collect_all([work.get_future()]).then(id) / ... / f.wait()",
    "f = Future(); work.get_future().then(f.set_result) / ... / f.wait()",
    "f = Future(); f.set_result(0); f = f.then(lambda _: work.wait()) / ... / f.wait()",
    "f = work.get_future(); f.add_done_callback(lambda f: f.wait()) / ... / f.wait()",
    "e = threading.Event(); work.get_future().add_done_callback(lambda _: e.set()) / ... / e.wait()",
    "e = threading.Event(); work.get_future().then(lambda _: e.set()) / ... / while not e.is_set(): pass",
    "q = queue.Queue(); work.get_future().then(q.put) / ... / q.get()",
    "f = PythonFuture(); work.get_future().then(f.set_result) / ... / f.result()",
    "work.is_completed() / ... / while not work.is_completed(): pass",
    "f = work.get_future(); f.done() / ... / while not f.done(): pass",
    "any(work.is_completed() for _ in range(3)) / ... / work.wait(); assert work.is_completed()",
    "f = work.get_future() / ... / dist.barrier(); assert f.done()",
]


@pytest.mark.parametrize("has_ended", [False, True])
@each_of(
    [
        *(f"read: {line.replace('...', 'total.sum()')}" for line in WAITS),
        *(f"sound: {line} / total.sum()" for line in WAITS),
        "read: work.get_future().then(id) / total.sum()",
        "never waited: work.get_future()",
        "sound: l = []; work.get_future().add_done_callback(l.append) / while not l: pass / total.sum()",
        "sound: torch._C.wait(work.get_future()) / total.sum()",
        "sound: assert work.wait.__qualname__.endswith('wait') / work.wait()",  # DeepSpeed asks for it
        "sound: work.is_completed() or work.wait() / total.sum()",
        "sound: torch._C._distributed_c10d._create_work_from_future(work.get_future()).wait() / total.sum()",
    ]
)
def test_kind_of_wait(line, has_ended):
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    if has_ended:
        let_it_end(work)
    run(line, total=total, work=work)


CALLS = [
    "work = dist.all_reduce_coalesced([piece, whole], async_op=True)",
    "work = dist.all_gather_coalesced([[whole[:2]], [whole[2:]]], [piece], async_op=True)",
    "with coalescing(async_ops=True) as work: dist.all_reduce(piece); dist.all_reduce(whole)",
    "with coalescing(async_ops=True) as work: dist.all_gather_into_tensor(whole, piece)",
    "with coalescing(async_ops=True) as work: dist.reduce_scatter_tensor(piece, whole)",
]


@each_of(
    [
        *(f"wrote: {line} / whole.zero_() / work.wait()" for line in CALLS),
        *(f"sound: {line} / work.wait() / whole.zero_()" for line in CALLS),
    ]
)
def test_kind_of_call(line):
    run(line, piece=torch.ones(2), whole=torch.ones(4))
