"""The fix for a stream that is resumed several times."""

import contextlib
import itertools

import torch
from datasets import Dataset

import distrepro_fixes


def stream(shape):
    return shape(Dataset.from_dict({"id": list(range(24))}).to_iterable_dataset(2))


class Leg(torch.utils.data.IterableDataset):
    """Gives three ids and the state after them, from a loader's worker too."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield [int(row["id"]) for row in itertools.islice(self.rows, 3)], self.rows.state_dict()


def check_each_leg_goes_on_where_the_last_stopped_and_its_state_is_plain(folder):
    shapes = [lambda rows: rows, lambda rows: rows.map(dict).with_format("torch")]
    for shape, workers in itertools.product(shapes, (0, 1)):
        read, state = [], None
        for fixes in (True, True, True, False):
            with distrepro_fixes.apply("datasets-8308") if fixes else contextlib.nullcontext():
                rows = stream(shape)
                if state:
                    rows.load_state_dict(state)
                loader = torch.utils.data.DataLoader(Leg(rows), None, num_workers=workers, collate_fn=tuple)
                ids, state = next(iter(loader))
            read += ids
        assert read == list(range(12)), (workers, read)
