"""The accelerate fixes on real releases and ranks. What the ranks run is in accelerate_on_ranks/."""

import dataclasses
from pathlib import Path

import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from tools.releases import interpreter_for

import distrepro_fixes
from distrepro.cases.reading import read_case
from distrepro.cases.runner import CaseRunner
from distrepro.ranks.options import RankOptions

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("accelerate fixes")]

CHECKS = Path(__file__).with_name("accelerate_on_ranks")
NEWEST = "1.16.0"  # has the open bugs only
OLDER = "1.12.0"  # also has 3280, 3952, 4235 and 4245
BEFORE_3556 = "1.6.0"
FIXES = [name.partition("-")[2] for name in distrepro_fixes.available() if name.startswith("accelerate-")]
FIXES.remove("4206")  # it needs peft, and is the only one that touches FSDP's checkpoints
LAST_STEP, AFTER_THE_LOOP = 4, 5

# A case's ranks are forked, while a script's each import torch.
CASE_FILE = """\
'Calls one check with each example.'
from distrepro.cases import Case

CASE = Case(id="check-1", package="accelerate", title="-", kind="silent", when="-", harm="-",
            symptom="AssertionError", world_sizes=[1, 2, 3])

def control():
    import {module}

def trigger():
    import {module}

    for arguments in {examples!r}:
        try:
            {check}(*arguments)
        except Exception as error:
            error.add_note(f"for {{arguments}}")
            raise
"""


@pytest.fixture(scope="module")
def runners():
    with (
        CaseRunner(RankOptions(nproc=1, backend="gloo", timeout=180), print) as one,
        CaseRunner(RankOptions(nproc=2, backend="gloo", timeout=180), print) as two,
        CaseRunner(RankOptions(nproc=3, backend="gloo", timeout=180), print) as three,
    ):
        yield {1: one, 2: two, 3: three}


@pytest.fixture
def run(runners, tmp_path):
    def run(check, version, examples=((),), world_size=2):
        path = tmp_path / "check_1.py"
        path.write_text(CASE_FILE.format(module=check.partition(".")[0], check=check, examples=examples))
        release = interpreter_for("accelerate", version, ["torchdata"])
        interpreter = dataclasses.replace(release, paths=(*release.paths, str(CHECKS)))
        result = runners[world_size].run(read_case(path), interpreter)
        assert (result.verdict, result.version) == ("not-affected", version), result.evidence or result.detail

    return run


def draw(count, *strategies):
    """Seeded examples, drawn ahead so that one start of the ranks serves them all."""
    examples = []

    @seed(4359)
    @settings(max_examples=count, database=None, deadline=None, phases=[Phase.generate])
    @given(st.tuples(*strategies))
    def keep(example):
        examples.append(example)

    keep()
    return examples


def jobs(stateful):
    switches = dict.fromkeys(("seedable", "own_generator", "dispatch"), st.booleans())
    return st.fixed_dictionaries({"stateful": stateful, **switches})


STOPS = st.integers(0, 1), st.integers(1, AFTER_THE_LOOP)


@pytest.mark.parametrize("world_size", [2, 3])
def test_a_sized_stream_is_gathered_exactly_once(run, world_size):
    edges = [(10, 4, False, False), (10, 2, True, False), (1, 5, False, False), (24, 4, False, False)]
    drawn = draw(80, st.integers(0, 40), st.integers(1, 5), st.booleans(), st.booleans())
    run("padding.check_a_stream_is_gathered_once", NEWEST, edges + drawn, world_size)


def test_an_unsized_stream_is_left_alone(run):
    run("padding.check_an_unsized_stream_is_left_alone", NEWEST)


def test_a_stream_split_by_worker_gives_the_right_samples_or_a_warning(run):
    run("padding.check_workers_give_the_right_samples_or_a_warning", NEWEST)


@pytest.mark.parametrize("world_size", [1, 2])
def test_save_state_resumes_a_shuffled_loader_anywhere(run, world_size):
    with_workers = [
        ([3996], {"own_generator": own_generator, "workers": 1, "persistent": True}, 0, step)
        for own_generator in (True, False)
        for step in (2, AFTER_THE_LOOP)
    ]
    drawn = draw(25, st.just([3996]), jobs(st.just(False)), *STOPS)
    run("resuming.check_resumes", NEWEST, with_workers + drawn, world_size)


@pytest.mark.parametrize("world_size", [1, 2])
def test_state_dict_resumes_a_shuffled_loader_anywhere(run, world_size):
    job = {"stateful": True, "workers": 1}
    with_workers = [
        ([4195], job, 0, 2, True),
        ([4195], {**job, "seedable": True}, 0, 2, True),
        ([4195], {**job, "seedable": True}, 0, LAST_STEP, True),
        ([4195], {**job, "own_generator": True, "persistent": True}, 1, 2, True),
    ]
    drawn = draw(25, st.just([4195]), jobs(st.just(True)), *STOPS, st.just(True))
    run("resuming.check_resumes", NEWEST, with_workers + drawn, world_size)


def test_a_dispatched_loader_resumes_after_any_step(run):
    datasets = st.sampled_from(["list", "stream", "stream with state"])
    drawn = draw(12, datasets, st.integers(0, 8), st.booleans(), st.booleans())
    with_a_worker = ("stream with state", 0, False, False, 1)
    run("dispatching.check_resumes_after_any_step", NEWEST, [with_a_worker, *drawn], world_size=3)


@pytest.mark.parametrize("world_size", [1, 3])
def test_what_a_sampler_chose_is_gathered_exactly_once(run, world_size):
    switch = st.booleans()
    drawn = draw(40, st.integers(1, 20), st.integers(1, 30), st.integers(1, 3), switch, switch, switch)
    run("sampling.check_the_chosen_samples_are_gathered_once", NEWEST, drawn, world_size)


def test_samplers_that_do_not_tell_their_length_are_counted(run):
    run("sampling.check_other_samplers_are_counted", NEWEST)


def test_an_order_saved_as_tensors_still_loads(run):
    run("resuming.check_an_order_saved_as_tensors_loads", NEWEST, world_size=1)


def test_checkpoints_load_with_and_without_the_fixes(run):
    run("resuming.check_checkpoints_load_with_and_without_the_fixes", NEWEST)


def test_a_state_loads_with_and_without_the_fixes_however_it_was_stored(run):
    jobs = [{}, {"workers": 1}, {"seedable": True}, {"dispatch": True}]
    run("checkpoints.check_states_load_either_way", NEWEST, [(job,) for job in jobs])


def test_ranks_that_were_seeded_apart_resume_from_any_ranks_state(run):
    run("checkpoints.check_any_ranks_state_does_for_all", NEWEST, [(0,), (2,)])


@pytest.mark.parametrize("world_size", [1, 2])
def test_results_that_are_not_one_for_each_sample_are_never_cut(run, world_size):
    run("sampling.check_no_result_is_dropped", OLDER, world_size=world_size)


@pytest.mark.parametrize("version", [NEWEST, OLDER])
class TestWithAndWithoutTheBug:
    def test_ranks_log_in_turn_under_the_callers_name(self, run, version):
        run("collectives.check_ranks_log_in_turn_under_the_callers_name", version, world_size=3)

    def test_any_tensor_is_copied_from_any_rank(self, run, version):
        run("collectives.check_any_tensor_is_copied_from_any_rank", version, world_size=3)

    def test_the_rest_of_a_skipped_epoch_is_gathered_exactly_once(self, run, version):
        switch, few = st.booleans(), st.integers(1, 3)
        drawn = draw(40, switch, few, switch, switch, few, st.integers(0, 12))
        run("padding.check_a_skipped_loader_is_gathered_once", version, drawn, world_size=3)


def test_a_copy_of_nothing_is_refused(run):
    run("collectives.check_a_copy_of_nothing_is_refused", OLDER)


def test_the_resume_fixes_work_together_in_any_order(run):
    drawn = draw(25, st.permutations([3952, 3996, 4165, 4195]), jobs(st.booleans()), *STOPS)
    run("resuming.check_resumes", OLDER, drawn, world_size=3)


def test_a_job_can_be_restarted_twice_in_one_epoch(run):
    run("resuming.check_a_resumed_epoch_can_be_saved_again", OLDER)


def test_fixes_stack_twice_and_come_off_in_any_order(run):
    drawn = draw(4, st.permutations(FIXES * 2), st.permutations(range(2 * len(FIXES))))
    run("composing.check_fixes_stack_and_come_off", OLDER, drawn)


LOOPS = st.fixed_dictionaries(
    {
        "steps": st.sampled_from([2, AFTER_THE_LOOP]),
        "reseeds": st.booleans(),
        "sets_epoch": st.booleans(),
        "resumes_by": st.sampled_from(["skip_first_batches", "continue"]),
    }
)
PLACES = st.tuples(st.integers(0, 1), st.integers(0, 2))


class TestWhatWasRightStaysTheSame:
    @pytest.mark.parametrize("world_size", [1, 2])
    def test_a_run_that_loads_nothing(self, run, world_size):
        reseeding, with_workers = ({}, {"reseeds": True}, None), ({"stateful": True, "workers": 1}, {}, None)
        examples = [reseeding, with_workers, *draw(15, jobs(st.booleans()), LOOPS, PLACES)]
        run("harmless.check_a_run_that_loads_nothing_is_the_same", NEWEST, examples, world_size)

    @pytest.mark.parametrize(("version", "world_size"), [(NEWEST, 1), (NEWEST, 2), (OLDER, 2)])
    def test_a_resume_that_was_exact(self, run, version, world_size):
        from_the_global_generator = {"dispatch": True}
        known = [
            (from_the_global_generator, {"steps": 2}, (1, 0), True),
            (from_the_global_generator, {"steps": 2}, (0, 2), True),
            (from_the_global_generator, {"reseeds": True}, (1, 2), True),
            ({"own_generator": True}, {"resumes_by": "continue"}, (0, 2), True),
            ({"own_generator": True}, {}, (0, LAST_STEP), True),
            ({"dispatch": True, "stateful": True, "seedable": True}, {"sets_epoch": True}, (1, 1), True),
        ]
        examples = known + draw(25, jobs(st.booleans()), LOOPS, PLACES)
        run("harmless.check_a_resume_that_was_exact_stays_so", version, examples, world_size)

    def test_an_epoch_that_the_script_set_on_its_sampler(self, run):
        examples = [(0, [5, 6]), (0, [0, 0, 1, None]), (7, [None])]
        run("harmless.check_a_sampler_keeps_the_epoch_that_the_script_set", BEFORE_3556, examples)

    def test_a_loss_repeated_to_the_batch_size(self, run):
        run("sampling.check_a_whole_dataset_is_still_cut_by_accelerate", NEWEST, world_size=1)

    @pytest.mark.parametrize(
        "check",
        [
            "skipping_without_a_checkpoint_is_the_same",
            "a_state_still_goes_into_json",
            "every_rank_still_writes_accelerates_own_file",
            "logging_from_all_ranks_gains_no_barrier",
            "a_copy_gains_no_all_reduce",
            "the_rest_of_a_subset_is_gathered_whole",
            "a_stream_with_a_wrong_length_loses_no_sample",
            "a_script_may_drop_its_workers_repeats_itself",
        ],
    )
    def test_a_program(self, run, check):
        run(f"harmless.check_{check}", OLDER)


@pytest.mark.parametrize(
    "check",
    [
        "skips_leave_the_rest_of_the_epoch",
        "a_batch_sampler_keeps_the_epoch_that_the_script_set",
        "a_batch_that_is_taken_alone_is_still_cut_to_its_samples",
        "an_old_iterator_that_is_dropped_does_not_end_a_later_pass",
    ],
)
def test_skipping_and_leaving_a_loop(run, check):
    run(f"leaving.check_{check}", NEWEST)


def test_a_sampler_left_to_the_loader_follows_its_count(run):
    run("harmless.check_a_sampler_left_to_the_loader_follows_its_count", BEFORE_3556)


@pytest.mark.parametrize(
    ("version", "needless"),
    [
        (NEWEST, [3280, 3556, 4245]),
        (BEFORE_3556, [4206]),
        ("0.25.0", [3952, 4165, 4195, 4206, 4245, "dispatch-dataset-state", "split-dispatch-resume"]),
    ],
)
def test_a_fix_is_needless_without_its_bug_or_its_feature(run, version, needless):
    run("harmless.check_which_fixes_are_needless", version, [(needless,)])


def test_a_renamed_part_is_not_taken_for_a_missing_feature(run):
    run("harmless.check_a_renamed_part_is_not_taken_for_a_missing_feature", NEWEST, world_size=1)
