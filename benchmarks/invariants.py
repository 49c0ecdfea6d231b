"""What the invariants cost on ten million weights, beside a broadcast and `torch.testing.assert_close`."""

import json
import statistics
from pathlib import Path

from benchmarks.measuring import show, show_target, time_tests

_COPY_MEBIBYTES = 4 * 10**7 / 2**20
_LABELS = {
    "by_hand": "broadcast and assert_close",
    "replicas": "assert_replicas_agree",
    "step_by_hand": "a step of DDP, the same on a copy, and assert_close",
    "step": "assert_step_matches_reference, with a step of DDP",
    "training": "assert_training_matches_reference, with a step of DDP",
}
_BASELINES = {"replicas": "by_hand", "step": "step_by_hand", "training": "step_by_hand"}


def on_ten_million_weights(folder: Path) -> None:
    time_tests(folder, "distrepro_invariants", 3 * len(_LABELS))
    rows = [json.loads(line) for line in (folder / "figures").read_text().splitlines()]
    seconds, copies = {}, {}
    for name, label in _LABELS.items():
        walls, cpus, peaks = zip(*(row[1:] for row in rows if row[0] == name), strict=True)
        seconds[name], copies[name] = statistics.median(walls), max(peaks) / _COPY_MEBIBYTES
        show(
            label,
            f"{seconds[name]:.3f} s, {statistics.median(cpus):.3f} s of CPU, {max(peaks):.0f} MiB a rank",
        )
    for name, baseline in _BASELINES.items():
        ratio, more = seconds[name] / seconds[baseline], copies[name] - copies[baseline]
        show_target(f"{name}, against the same by hand", f"{ratio:.1f}x", "3x", ratio <= 3)
        show_target("its further memory, in copies of the weights", f"{more:.1f}", "4", more <= 4)
