"""The grain fix, from every place at which a state can have been taken without it."""

from itertools import islice

import grain.python as grain
from grain.experimental import WindowShuffleIterDataset

import distrepro_fixes


def check_every_state_from_before_the_fix_resumes_in_the_unbroken_order(folder):
    unthreaded = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    samples = grain.MapDataset.range(20).to_iter_dataset(unthreaded)
    dataset = WindowShuffleIterDataset(samples, window_size=8, seed=7)
    unbroken = list(dataset)
    for done in range(20):
        saved, restored = iter(dataset), iter(dataset)
        list(islice(saved, done))
        with distrepro_fixes.apply("grain-1178"):
            restored.set_state(saved.get_state())
            assert list(restored) == unbroken[done:], done
