"""The fixes for a dispatched loader's state."""

import copy

from common import start
from torch.utils.data import DataLoader

import distrepro_fixes
from distrepro_repros.accelerate._resuming import Stream
from distrepro_repros.accelerate.accelerate_dispatch_dataset_state import ResumableStream

DATASETS = {"list": lambda size: list(range(size)), "stream": Stream, "stream with state": ResumableStream}


def check_resumes_after_any_step(dataset, leftover, split, drop_last, workers=0):
    accelerator = start(dispatch_batches=True, split_batches=split, use_stateful_dataloader=True)
    step = 3 * accelerator.num_processes

    def new_loader():
        samples = DATASETS[dataset](3 * step + leftover)
        return accelerator.prepare(
            DataLoader(samples, batch_size=step if split else 3, drop_last=drop_last, num_workers=workers)
        )

    def steps_of(loader):
        return [accelerator.gather_for_metrics(batch).tolist() for batch in loader]

    whole = steps_of(new_loader())
    fix = "accelerate-split-dispatch-resume" if split else "accelerate-dispatch-dataset-state"
    with distrepro_fixes.apply(fix):
        loader, seen, states = new_loader(), [], []
        for batch in loader:
            seen.append(accelerator.gather_for_metrics(batch).tolist())
            states.append(copy.deepcopy(loader.state_dict()))
        assert seen == whole, f"with the fix an epoch is {seen}, not {whole}"
        for done, state in enumerate(states[:-1], 1):
            if 2 * sum(map(len, whole[done:])) < accelerator.num_processes:
                continue  # accelerate cannot pad so short a pass, resumed or not
            resumed = new_loader()
            resumed.load_state_dict(state)
            rest = steps_of(resumed)
            assert rest == whole[done:], f"after {done} steps came {rest}, not {whole[done:]}"
        if dataset != "stream with state":  # where a pass after its end starts is up to that dataset
            resumed = new_loader()
            resumed.load_state_dict(states[-1])
            assert steps_of(resumed) == whole, "the epoch after a finished one is not whole"
