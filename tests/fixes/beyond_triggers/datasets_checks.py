"""The datasets fix, on a release with the bug."""

import itertools

import torch
from datasets import Dataset
from datasets.distributed import split_dataset_by_node

import distrepro_fixes


def own_stream(shards):
    table = Dataset.from_dict({"id": list(range(24))}).to_iterable_dataset(shards)
    return split_dataset_by_node(table, torch.distributed.get_rank(), torch.distributed.get_world_size())


def ids(stream):
    return [int(row["id"]) for row in stream]


def check_each_rank_skips_its_own_samples_until_the_fix_is_undone(folder):
    with distrepro_fixes.apply("datasets-8568"):
        for shards, skipped in itertools.product([2, 4, 6], [0, 1, 7, 12, 30]):
            expected = ids(own_stream(shards))[skipped:]
            assert ids(own_stream(shards).skip(skipped)) == expected
            assert ids(own_stream(shards).map(dict).skip(skipped).map(dict)) == expected
            assert ids(own_stream(shards).with_format("torch").skip(skipped)) == expected
    assert ids(own_stream(2).skip(1)) == list(range(1, 24))


def check_a_skip_before_the_split_is_left_alone(folder):
    stream = Dataset.from_dict({"id": list(range(24))}).to_iterable_dataset(2).skip(4)
    mine = split_dataset_by_node(stream, torch.distributed.get_rank(), 2)
    before = ids(mine)
    with distrepro_fixes.apply("datasets-8568"):
        assert ids(mine) == before


def check_a_saved_position_resumes(folder):
    with distrepro_fixes.apply("datasets-8568"):
        stream = own_stream(4).skip(2)
        start = ids(itertools.islice(stream, 5))
        resumed = own_stream(4).skip(2)
        resumed.load_state_dict(stream.state_dict())
        assert start + ids(resumed) == ids(own_stream(4))[2:]
