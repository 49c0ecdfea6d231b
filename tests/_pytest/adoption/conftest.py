import pytest


@pytest.fixture(scope="session")
def suite(new_project):
    def make(sample):
        project = new_project()
        project.copy_sample(sample)
        project.copy_sample("deepspeed_harness")
        (project.folder / "test_deepspeed_harness.py").rename(project.folder / "deepspeed_harness.py")
        project.write("pytest.ini", "[pytest]\naddopts = -p deepspeed_harness\n")
        return project

    return make
