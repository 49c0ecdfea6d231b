"""A small framework that averages numbers over ranks. POCKET_FAULTS names the faults to plant in it."""

import os
import signal
import time

FAULTS = set(os.environ.get("POCKET_FAULTS", "").split())


def mean(shares, rank, *, mode, bucket, overlap, clip, layout):
    if layout == "sparse" and mode == "split":
        raise ValueError("the split mode does not support a sparse layout")
    values = [value for share in shares for value in share]
    if "silent" in FAULTS and overlap and bucket >= 3:
        values.pop()
        if clip:
            values[len(values)]
    if "assertion" in FAULTS and layout == "strided":
        assert rank == 0
    if "segfault" in FAULTS and layout == "packed" and clip and rank == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "hang" in FAULTS and layout == "sparse" and overlap and rank == 1:
        time.sleep(600)
    if "always-hangs" in FAULTS:
        time.sleep(600)
    while "spins" in FAULTS:
        pass
    if "crowded" in FAULTS and rank == 0:
        _work_on_a_crowded_core(0.4)
    if "three" in FAULTS and len(shares) == 3 and mode == "split":
        return 0
    return sum(values) / len(values)


def _work_on_a_crowded_core(seconds):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in range(9):
        if not os.fork():  # it is ended with the rank
            while True:
                pass
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
