"""Runs the named parts, or all of them, and prints each figure beside its target."""

import importlib.metadata
import os
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import adoption, faults, hunts, invariants, races, runner, versions, vetting

PARTS = {
    "runner": runner.beside_other_tools,
    "shared": runner.shared_beside_torchrun,
    "length": runner.over_a_long_run,
    "ranks": runner.over_world_sizes,
    "adoption": adoption.gloo_suite,
    "races": races.cost_of_the_check,
    "faults": faults.time_to_report,
    "invariants": invariants.on_ten_million_weights,
    "vet": vetting.beside_torchrun,
    "audit": versions.audit,
    "matrix": versions.matrix,
    "hunts": hunts.beside_torchrun,
    "hunt-overhead": hunts.overhead,
    "hunt-memory": hunts.over_a_long_hunt,
}

if unknown := set(sys.argv[1:]) - PARTS.keys():
    sys.exit(f"unknown part {', '.join(sorted(unknown))}: choose from {', '.join(PARTS)}")
print(
    f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {importlib.metadata.version('torch')}"
)
for name in sys.argv[1:] or PARTS:
    print(f"\n{name} (load average {os.getloadavg()[0]:.1f})", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        PARTS[name](Path(folder))
