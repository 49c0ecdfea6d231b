import math

import numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distrepro.invariants.values import difference, snapshot

ODD_FLOATS = [0.0, -0.0, 1.0, 1.01, 2.0, math.inf, -math.inf, math.nan]
VALUES = {
    **dict.fromkeys([torch.float64, torch.float32, torch.bfloat16, torch.complex64], ODD_FLOATS),
    torch.int64: [0, 1, 2**60, 2**60 + 1, -(2**63)],
    torch.uint8: [0, 1, 255],
    torch.bool: [False, True],
}


@settings(max_examples=300)
@given(st.data())
def test_tensors_compare_as_the_lists_of_their_values_do(data):
    dtype = data.draw(st.sampled_from(list(VALUES)))
    shape = data.draw(st.sampled_from([(), (0, 2), (1,), (3,), (40,), (2, 40), (40, 2), (2, 3, 4)]))
    sides = [torch.ones(shape, dtype=dtype) for _ in range(2)]
    for _ in range(data.draw(st.integers(0, 2)) if sides[0].numel() else 0):
        index = data.draw(st.integers(0, sides[0].numel() - 1))
        for side in sides:
            side.view(-1)[index] = data.draw(st.sampled_from(VALUES[dtype]))
    tolerances = data.draw(st.sampled_from([(0, 0), (0.1, 0), (0, 1)]))
    wrap = data.draw(st.sampled_from([lambda x: x, lambda x: {"w": x}, lambda x: [1, x]]))
    got, expected = (snapshot(wrap(side)).value for side in sides)
    lists = [wrap(side.tolist()) for side in sides]
    assert difference(got, expected, *tolerances) == difference(*lists, *tolerances)
    assert difference(got, lists[1], *tolerances) == difference(*lists, *tolerances)


def test_a_difference_far_into_a_large_array():
    got, expected = numpy.zeros((2, 3, 100_000))
    got[2, 99_999] = 1
    assert difference(got, expected, 0, 0) == "[2][99999] is 1.0, expected 0.0"


def test_a_snapshot_keeps_each_value_that_one_tensor_has_had():
    weights = torch.zeros(2)
    history = snapshot(weights.add_(1) for _ in range(2)).value
    assert difference(history, [[1, 1], [2, 2]], 0, 0) is None


def test_arrays_in_containers_that_do_not_match_are_shown_as_lists():
    got, expected = (snapshot({key: torch.ones(2)}).value for key in "ab")
    assert difference(got, expected, 0, 0) == "got {'a': [1.0, 1.0]}, expected {'b': [1.0, 1.0]}"
