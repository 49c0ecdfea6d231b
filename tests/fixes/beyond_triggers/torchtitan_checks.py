"""The torchtitan fix, on a release with the bug."""

import collections

import numpy
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torchtitan.distributed.tensor_parallel import NoParallel

import distrepro_fixes
from distrepro_fixes.torchtitan_4288 import REPLACEMENT
from distrepro_repros.torchtitan.torchtitan_4288 import Gate

Routed = collections.namedtuple("Routed", ["scores", "top_k"])
ROWS = torch.arange(12.0).reshape(4, 3)


def routed(style, rows):
    gate = Gate(lambda scores: Routed(scores, 2))
    return parallelize_module(gate, init_device_mesh("cpu", (2,)), style)(rows)


def check_a_sharded_input_is_gathered_and_a_named_tuple_stays_one(folder):
    mine = ROWS.chunk(2)[torch.distributed.get_rank()]
    with distrepro_fixes.apply("torchtitan-4288"):
        for style in (NoParallel, REPLACEMENT):
            output = routed(style(input_layout=Shard(0)), mine)
            assert (type(output), output.top_k, output.scores.placements) == (Routed, 2, (Replicate(),))
            torch.testing.assert_close(output.scores.to_local(), Gate(lambda scores: scores)(ROWS))


def check_the_error_returns_once_the_fix_is_undone(folder):
    with numpy.testing.assert_raises_regex(AttributeError, "'Routed' object has no attribute 'placements'"):
        routed(NoParallel(), ROWS)
