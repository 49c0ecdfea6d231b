"""Programs that are right without a fix. Each must do the same with it."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import accelerate
import torch
from common import Stream, error_of, start
from padding import prepare
from resuming import STEPS, Job, fixes, save_counting, shared_folder, skip
from torch.utils.data import DataLoader

import distrepro_fixes
from distrepro_repros._accelerate import gathered_for_metrics, samples_of
from distrepro_repros.accelerate.accelerate_3556 import SAMPLES, RotatingSampler

EPOCHS = 3


def assert_unchanged(program, *numbers):
    expected = program()
    with fixes(*numbers):
        found = program()
    assert found == expected, f"with the fix {found}, without it {expected}"
    return expected


@dataclasses.dataclass
class Loop:
    """A training loop, and how it resumes."""

    job: Job
    steps: int = STEPS + 1  # it breaks after this many
    reseeds: bool = False
    sets_epoch: bool = False
    resumes_by: str = "skip_first_batches"  # or "continue"

    def run(self, folder, save_at=None, resume_at=None):
        """What it saw and drew after the place where it saved or resumed. Step 0 is before the epoch."""
        accelerator, loader = self.job.start(seed=1)
        first, done = resume_at or (0, 0)
        if resume_at:
            accelerator.load_state(folder)
        seen, draws = [], []

        def reach(place):
            if place == save_at:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
                seen.clear()

        for epoch in range(first, EPOCHS):
            reach((epoch, 0))
            if done >= self.steps:  # it saved just before its break
                done = 0
                continue
            if self.reseeds:
                accelerate.utils.set_seed(100 + epoch)
            if self.sets_epoch:
                loader.set_epoch(epoch)
            batches, start_at = loader, 1
            if done and self.job.stateful:
                batches, start_at = loader if done < STEPS else [], done + 1
            elif done and self.resumes_by == "skip_first_batches":
                batches, start_at = skip(accelerator, loader, done, self.job), done + 1
            for step, batch in enumerate(batches, start_at):
                if step > done:
                    seen += accelerator.gather(batch).tolist()
                    draws.append(torch.rand(1).item())
                    reach((epoch, step))
                if step == self.steps:
                    break
            done = 0
        return seen, draws


def check_a_run_that_loads_nothing_is_the_same(job, loop, save_at):
    with shared_folder() as folder:
        assert_unchanged(lambda: Loop(Job(**job), **loop).run(folder, save_at), 3996, 4165, 4195)


def check_a_resume_that_was_exact_stays_so(job, loop, place, must_be_exact=False):
    # All ranks write one file, and a dispatched loader's state is right on rank 0 alone: exact only by luck.
    against_the_race = [4165] if job.get("stateful") and job.get("dispatch") else []

    def is_exact():
        with fixes(*against_the_race), shared_folder() as folder:
            training = Loop(Job(**job), **loop)
            return training.run(folder, save_at=place)[0] == training.run(folder, resume_at=place)[0]

    was_exact = is_exact()
    assert was_exact or not must_be_exact, "it is not exact without the fixes"
    if was_exact:
        with fixes(3996, 4195):
            assert is_exact(), "it was exact without the fixes"


def check_skipping_without_a_checkpoint_is_the_same():
    def program():
        accelerator, loader = Job(seedable=True).start(seed=1)
        passes = [loader, accelerator.skip_first_batches(loader, 1), loader]
        return [samples_of(each) for each in passes], loader.iteration

    assert_unchanged(program, 3996)


def check_a_state_still_goes_into_json():
    def program():
        _, loader = Job(stateful=True).start(seed=1)
        batches = iter(loader)
        next(batches)
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        return len(samples_of(loader))

    assert_unchanged(program, 4195)


def check_every_rank_still_writes_accelerates_own_file():
    def program():
        with shared_folder() as folder:
            own = Path(folder, str(torch.distributed.get_rank()))  # as on machines that share no disk
            save_counting(str(own))
            return (own / "dl_state_dict.bin").exists()

    assert assert_unchanged(program, 4165)


def check_a_sampler_keeps_the_epoch_that_the_script_set(before_prepare, epochs):
    def program():
        sampler = RotatingSampler()
        sampler.set_epoch(before_prepare)
        loader, orders = start().prepare(DataLoader(range(SAMPLES), sampler=sampler)), []
        for epoch in epochs:
            if epoch is not None:
                sampler.set_epoch(epoch)
            orders.append(samples_of(loader))
        return orders

    assert_unchanged(program, 3556)


def check_a_sampler_left_to_the_loader_follows_its_count():
    with fixes(3556):
        accelerator = start()
        loader = accelerator.prepare(DataLoader(range(SAMPLES), sampler=RotatingSampler()))
        firsts = [samples_of(map(accelerator.gather, loader))[0] for _ in range(3)]
    assert firsts == [0, 1, 2], firsts


def collectives_of(operation, program):
    with mock.patch.object(torch.distributed, operation, wraps=getattr(torch.distributed, operation)) as spy:
        program()
    return spy.call_count


def check_logging_from_all_ranks_gains_no_barrier():
    start()
    logger = accelerate.logging.get_logger("all")

    def program():
        return collectives_of("barrier", lambda: logger.error("-", in_order=True, main_process_only=False))

    assert_unchanged(program, 3280)


def check_a_copy_gains_no_all_reduce():
    start()

    def program():
        return collectives_of("all_reduce", lambda: accelerate.utils.copy_tensor_to_devices(torch.ones(2)))

    assert assert_unchanged(program, 4245) == 2


def check_the_rest_of_a_subset_is_gathered_whole():
    def program():
        accelerator, loader, _ = prepare(range(13), 2, sampler=range(8))
        return gathered_for_metrics(accelerator, accelerator.skip_first_batches(loader, 1))

    assert assert_unchanged(program, 4235) == [4, 5, 6, 7]


class Underestimated(Stream):
    def __len__(self):
        return 5


def check_a_stream_with_a_wrong_length_loses_no_sample():
    def program():
        return gathered_for_metrics(*prepare(Underestimated(12), 2)[:2])

    assert assert_unchanged(program, 4359) == list(range(12))


def check_a_script_may_drop_its_workers_repeats_itself():
    def program():
        return sorted(set(gathered_for_metrics(*prepare(Stream(10), 4, num_workers=2)[:2])))

    assert assert_unchanged(program, 4359) == list(range(10))


def check_which_fixes_are_needless(expected):
    own = [case_id for case_id in distrepro_fixes.available() if case_id.startswith("accelerate-")]
    found = [case_id for case_id in own if not distrepro_fixes.apply(case_id).case_ids]
    assert found == [f"accelerate-{name}" for name in expected], found


def check_a_renamed_part_is_not_taken_for_a_missing_feature():
    with mock.patch.object(accelerate.data_loader, "DataLoaderAdapter", None):
        assert "was not applied" in error_of(RuntimeError, distrepro_fixes.apply, "accelerate-4195")
