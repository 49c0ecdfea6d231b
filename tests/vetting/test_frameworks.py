"""Real releases of accelerate, transformers, DeepSpeed and Lightning."""

import contextlib

import pytest
from tools.releases import interpreter_for

from .jobs import assert_as_expected, expectations, verdicts

SCRIPT = "framework_jobs.py"
JOBS = [job for job in expectations(SCRIPT) if job != "Offloaded"]
LAUNCHED = """
compute_environment: LOCAL_MACHINE
num_machines: 4
num_processes: 32
main_process_ip: head-node.invalid
main_process_port: 29500
"""
CONFIGURATIONS = {
    "FSDP": "fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: NO_WRAP}",
    "DEEPSPEED": "deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 3, zero3_init_flag: false}",
}

pytestmark = [pytest.mark.releases, pytest.mark.xdist_group("vet with frameworks")]


@pytest.fixture(scope="module")
def vetted(namespaces, tmp_path_factory):
    def run(script, jobs, *release, **options):
        with contextlib.chdir(tmp_path_factory.mktemp("jobs")):
            return verdicts(script, jobs, 2, interpreter_for(*release), **options)

    return run


@pytest.fixture(scope="module")
def with_old_deepspeed(vetted):
    return lambda *jobs, **options: vetted(
        SCRIPT, jobs, "deepspeed", "0.18.6", ["transformers", "accelerate"], **options
    )


@pytest.fixture(scope="module")
def found(with_old_deepspeed):
    return with_old_deepspeed(*JOBS, "Offloaded")


@pytest.mark.parametrize("job", JOBS)
def test_a_job(found, job):
    assert_as_expected(SCRIPT, job, found[job])


def test_a_large_model_is_built_small_and_the_user_is_told(found):
    size, attention = found["SevenBillion"].changes
    assert attention.startswith("FlashAttention")
    assert "about 6,738 million parameters" in size
    assert not found["Trained"].changes


def test_the_known_bug_that_a_script_hits_is_named_with_its_cure(found):
    (finding,) = found["Offloaded"].findings
    assert (finding.kind, finding.level, finding.case) == ("known-bug", "mistake", "deepspeed-7981")
    assert finding.remedy.startswith("Upgrade deepspeed to 0.")
    assert finding.remedy.endswith('distrepro_fixes.apply("deepspeed-7981")')


@pytest.mark.parametrize("kind", CONFIGURATIONS)
def test_accelerates_file_chooses_how_it_trains(with_old_deepspeed, tmp_path, kind):
    (path := tmp_path / "launch.yaml").write_text(
        f"{LAUNCHED}distributed_type: {kind}\n{CONFIGURATIONS[kind]}"
    )
    verdict = with_old_deepspeed("Trained", accelerate_file=str(path))["Trained"]
    assert_as_expected(SCRIPT, "Trained", verdict)
    reasons = {each.kind: each.reason for each in verdict.checks}
    assert "every parameter is sharded" in reasons["not-wrapped"]


def test_lightning(vetted):
    jobs = expectations("lightning_jobs.py")
    for job, verdict in vetted("lightning_jobs.py", jobs, "lightning", "2.6.6").items():
        assert_as_expected("lightning_jobs.py", job, verdict)
