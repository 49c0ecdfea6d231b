"""The webdataset fix leaves an order that was asked for."""

import torch
import webdataset

import distrepro_fixes
from distrepro_repros.webdataset.webdataset_502 import write_shards


def check_a_seed_or_detshuffle_gives_the_orders_that_it_gave(folder):
    shards = write_shards(folder, torch.distributed.get_rank(), world_size=1)

    def orders(**options):
        dataset = webdataset.WebDataset(shards, nodesplitter=webdataset.split_by_node, **options)
        return [[sample["__key__"] for sample in dataset] for _ in range(2)]

    for options in (
        {"shardshuffle": False},
        {"shardshuffle": 9, "seed": 0},
        {"shardshuffle": 9, "seed": 3, "detshuffle": True},
    ):
        before = orders(**options)
        with distrepro_fixes.apply("webdataset-502"):
            assert orders(**options) == before, options
