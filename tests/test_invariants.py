import pytest

pytestmark = pytest.mark.xdist_group("invariants")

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
    "test_replica_shapes[{}]": ["rank 1: got float32[0, 4], expected float32[0, 3]"],
    "test_resumed_dtype[{}]": ["rank 0: got float32[1], expected float16[1]"],
    "test_uninitialised_memory[{}]": ["rank 1: got [nan, nan, nan]"],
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


def test_data_that_would_hide_a_bug_is_refused(tests):
    assert "give each rank different data" in tests["test_step_on_equal_data"].text
    assert "too small to tell from no step at all" in tests["test_step_below_rounding"].text
