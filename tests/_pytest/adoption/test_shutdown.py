import pytest


@pytest.mark.parametrize("flags", [[], ["--ranks-adopt"]], ids=["own", "adopted"])
def test_a_rank_leaves_what_a_real_exit_leaves(project, flags):
    project.copy_sample("shutdown")
    run = project.run(*flags)
    assert list(run.outcomes().values()) == ["passed"] * 3
    assert ("distrepro: adopted 3 tests" in run.output) == bool(flags)
    assert "fresh interpreters" not in run.output
