"""The fix for a loader that is restored at an epoch's end, on states from before it."""

from itertools import islice, product

from torchdata.stateful_dataloader import StatefulDataLoader

import distrepro_fixes


def check_two_more_passes_are_those_of_the_unbroken_loader(folder):
    for shuffle, drop_last, steps in product((False, True), (False, True), (1, 2, None)):
        first, second = (StatefulDataLoader(range(7), 2, shuffle, drop_last=drop_last) for _ in range(2))
        batches = iter(first)
        list(islice(batches, steps))
        second.load_state_dict(first.state_dict())
        unbroken = [[each.tolist() for each in loader] for loader in (batches if steps else first, first)]
        with distrepro_fixes.apply("torchdata-1437"):
            resumed = [[each.tolist() for each in second] for _ in range(2)]
        assert resumed == unbroken, (shuffle, drop_last, steps, resumed, unbroken)
