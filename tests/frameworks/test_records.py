"""A package's facts are in one record, and all else follows from it."""

import json
import os
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from distrepro import frameworks
from distrepro.cases.catalog import load_catalog
from distrepro.environments.requirements import framework_of, short_lists
from distrepro.frameworks.records import PACKAGES

ROOT = Path(__file__).parents[2]
KNOWN = {package.name: package for package in PACKAGES}


def planned(**variables):
    command = [sys.executable, ROOT / "tools/nightly_jobs.py"]
    lines = subprocess.check_output(command, text=True, env={**os.environ, **variables}).splitlines()
    return {name: json.loads(value) for name, _, value in (line.partition("=") for line in lines)}


@pytest.mark.parametrize("name", KNOWN)
def test_a_record_is_found_by_its_name_and_its_requirements_parse(name):
    package = KNOWN[name]
    assert frameworks.package(canonicalize_name(name)) is package
    listed = [line for lines in short_lists(name).values() for line in lines]
    assert all(Requirement(line).name for line in [*listed, *package.undeclared.values()])
    assert name in metadata("distrepro").get_all("Provides-Extra")


def test_a_package_without_a_record_gets_the_defaults():
    assert frameworks.package("my-tool") == frameworks.Package("my-tool")
    assert [framework_of(name) for name in ("my-tool", "maxtext", "flax")] == ["torch", "jax", "jax"]


def test_the_workflow_runs_every_bundled_package_and_all_that_is_recorded():
    plan, jobs = planned(), yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())["jobs"]
    assert {*load_catalog().packages(), "torch", "releases"} <= {job["part"] for job in plan["jobs"]}
    assert [job["shard"] for job in plan["jobs"] if job["part"] == "recorded"] == ["1/4", "2/4", "3/4", "4/4"]
    assert jobs["plan"]["outputs"].keys() == plan.keys()
    assert jobs["run"]["strategy"]["matrix"] == {"include": "${{ fromJSON(needs.plan.outputs.jobs) }}"}
