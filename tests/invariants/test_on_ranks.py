import importlib.metadata

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("invariants")]

SAMPLES = ["missing [5], repeated [0]", "rank 0 saw [0, 1, 2]", "rank 1 saw [3, 4, 0]"]
SHOWN = {
    "test_samples[torch-{}]": SAMPLES,
    "test_samples[jax-{}]": SAMPLES,
    "test_replicas[{}]": ["rank 1: ['bias'] is [1.0], expected [0.0]"],
    "test_step[{}]": ["rank 0: ['weight'][0] is [-13.0, -13.0], expected [-6.0, -6.0]", "rank 1: ['weight']"],
    "test_resume[{}]": ["rank 1: got [0, 1, 2, 3, 4, 5], expected [3, 4, 5]"],
    "test_small_step[0.001-{}]": ["['weight'] is off by 0.0015"],
    "test_small_step[5e-06-{}]": ["['weight'] is off by 7.5"],
    "test_replica_dtypes[{}]": ["rank 1: ['w'] is bfloat16[2], expected float32[2]"],
    "test_replica_shapes[{}]": ["rank 1: [1] is float32[0, 4], expected float32[0, 3]"],
    "test_resumed_dtype[{}]": ["rank 0: got float32[1], expected float16[1]"],
    "test_uninitialised_memory[{}]": ["rank 1: got [nan, nan, nan]"],
    "test_samples_on_a_mesh[{}]": ["missing [1, 3, 5, 7], repeated [0, 2, 4, 6]", "rank 3 saw [0, 2, 4, 6]"],
    "test_large_replicas_in_a_group[{}]": ["from rank 2: rank 3: ['w'][399][250] is 2.0, expected 1.0"],
    "test_jax_replicas[{}]": ["rank 1: got [1.0, 1.0], expected [0.0, 0.0]"],
    "test_resized[1-{}]": ["rank 0: got [1, 3], expected [1, 2]"],
    "test_resized[3-{}]": ["uninterrupted one: rank 2: got [1, 3], expected [1, 2]"],
    "test_resume_with_an_idle_rank[{}]": ["rank 0: got [], expected [4]"],
    "test_buffer_that_is_not_persistent[{}]": ["rank 1: ['0.scale'] is 2.0, expected 1.0"],
}
REFUSED = {
    "test_resume_of_nothing": "the uninterrupted run's result has nothing to compare",
    "test_step_on_equal_data": "give each rank different data",
    "test_step_below_rounding": "too small to tell from no step at all",
    "test_step_with_a_stale_optimizer": "the optimizer holds the parameters from before sharding",
    "test_a_whole_mesh": "group is a mesh of 2 dimensions",
    "test_a_group_without_this_rank": "a device mesh that has this rank",
    "test_resized_from_values_that_differ": "Rank 1 differs from rank 0: got [1], expected [0]",
    "test_resized_past_the_check": "the new ranks never reached the check",
    "test_resized_in_two_ways": "different world sizes: [3, 4]",
    "test_resized_to_nothing": "world_size must be a whole number from 1 to 64, not 0",
}


@pytest.fixture(scope="module")
def tests(new_project):
    project = new_project()
    project.copy_sample("invariants")
    return project.run().tests


@pytest.mark.parametrize("name", SHOWN)
def test_it_fails_on_a_planted_fault_and_passes_without(tests, name):
    assert tests[name.format("sound")].outcome == "passed"
    assert tests[name.format("faulty")].outcome == "failed"
    for text in SHOWN[name]:
        assert text in tests[name.format("faulty")].text


@pytest.mark.parametrize("name", REFUSED)
def test_a_check_that_could_show_nothing_is_refused(tests, name):
    if "stale_optimizer" in name and importlib.metadata.version("torch").startswith("2.6."):
        pytest.skip("torch 2.6 does not run fully_shard on CPU")
    assert REFUSED[name] in tests[name].text.partition("\n\n")[0]


def test_a_step_is_averaged_over_its_group(tests):
    assert tests["test_step_in_a_group"].outcome == "passed"


def test_replicas_that_show_nothing_are_refused(tests):
    assert tests["test_values_that_show_nothing"].outcome == "passed"
