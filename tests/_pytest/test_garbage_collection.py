"""The runner collects garbage less often for its own work. Tests see the collector as the user left it."""

import gc

import pytest

TESTS = """
    import gc, pytest

    {at_import}

    def check():
        assert gc.get_threshold() == {expected}

    def test_unmarked_before():
        check()

    @pytest.mark.ranks(2, framework=None)
    def test_fresh():
        check()

    @pytest.mark.ranks(2, shared=True, framework=None)
    @pytest.mark.parametrize("number", range(3))
    def test_shared(number):
        check()

    def test_unmarked_after():
        check()
"""
USUAL = gc.get_threshold()


@pytest.mark.parametrize(
    ("in_plugin", "at_import", "first"),
    [(None, None, USUAL[0]), (900, None, 900), (0, None, 0), (None, 800, 800), (None, 10**6, 10**6)],
)
def test_tests_see_the_users_threshold(project, in_plugin, at_import, first):
    project.write("early.py", "" if in_plugin is None else f"import gc; gc.set_threshold({in_plugin})")
    setting = f"gc.set_threshold({at_import})" if at_import else ""
    project.write("test_it.py", TESTS.format(at_import=setting, expected=(first, *USUAL[1:])))
    assert list(project.run("-pearly").outcomes().values()) == ["passed"] * 6
