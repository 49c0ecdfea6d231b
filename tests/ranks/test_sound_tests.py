import pytest

pytestmark = pytest.mark.slow


def test_no_false_alarm(project):
    project.copy_sample("sound")
    run = project.run()
    assert set(run.outcomes().values()) == {"passed"}
    assert len(run.tests) == 16
    assert "distrepro: " not in run.output
