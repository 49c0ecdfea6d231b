def test_a_rank_flushes_and_closes_what_it_left_open(project):
    project.copy_sample("shutdown")
    run = project.run("--ranks-adopt")
    assert list(run.outcomes().values()) == ["passed"] * 3
    assert "distrepro: adopted 3 tests" in run.output
    assert "fresh interpreters" not in run.output
