"""Prints the nightly workflow's jobs, from the packages' records, as outputs of a GitHub Actions step."""

import json

from distrepro.frameworks.records import PACKAGES
from distrepro.matrix.nightly import FULL_MATRIX, chosen_parts, parse_sources

SHARDS = 4

jobs = [{"part": part, "shard": "1/1"} for part in chosen_parts((), parse_sources((), ()))]
jobs += [{"part": FULL_MATRIX, "shard": f"{number + 1}/{SHARDS}"} for number in range(SHARDS)]
print(f"jobs={json.dumps(jobs)}")
print(f"gpu-parts={json.dumps([package.name for package in PACKAGES if package.nightly_on_gpus])}")
