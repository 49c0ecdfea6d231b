"""`distrepro_fixes` as a training script uses it, on a planted framework with planted fixes."""

import importlib
import itertools
import logging
import subprocess
import sys
import textwrap

import pytest

import distrepro_fixes

FRAMEWORK = {
    "toyframe/__init__.py": "from toyframe.core import Base, Heir, send",
    "toyframe/core.py": """
        from textwrap import indent

        def send(): return "send"
        def send_later(): return "send_later"

        class Base:
            def name(self): return "base"
            @property
            def size(self): return 1

        class Heir(Base): pass
    """,
    "toyframe_user.py": "from toyframe import send",
    "toyframe/late.py": "from toyframe.core import send",
}
FIXES = {
    "toyframe_1": 'patches.wrap(core.Base, "name", lambda name: lambda self: name(self) + " one")',
    "toyframe_2": 'patches.wrap(core.Base, "name", lambda name: lambda self: name(self) + " two")',
    "toyframe_3": 'patches.wrap(core.Heir, "name", lambda name: lambda self: name(self) + " three")',
    "toyframe_4": 'patches.wrap(core, "send", lambda _: core.send_later)',
    "toyframe_5": 'patches.wrap(core.Base, "size", lambda size: property(lambda self: size.fget(self) + 1))',
    "toyframe_moved": 'patches.wrap(core, "send", lambda _: str); patches.wrap(core.Base, "gone", str)',
    "toyframe_idle": "pass",
    "toyframe_needless": "patches.none_needed()",
    "toyframe_featureless": 'patches.wrap(core, "send", lambda _: str); patches.wrap(core, "gone", str)\n'
    "def has_feature(): return False",
    "toyframe_renamed": 'patches.wrap(core, "gone", str)\ndef has_feature(): return True',
    "missingframe_1": "raise AssertionError",
}
WORDS = {"toyframe-1": "one", "toyframe-2": "two", "toyframe-3": "three"}


def plant_fix(folder, name, line):
    (folder / f"{name}.py").write_text(f"from toyframe import core\ndef install(patches):\n    {line}\n")
    importlib.invalidate_caches()


@pytest.fixture
def toyframe(tmp_path, monkeypatch):
    for folder in ("toyframe", "fixes"):
        (tmp_path / folder).mkdir()
    for name, source in FRAMEWORK.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    for name, line in FIXES.items():
        plant_fix(tmp_path / "fixes", name, line)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(distrepro_fixes, "__path__", [str(tmp_path / "fixes")])
    yield importlib.import_module("toyframe")
    for name in [name for name in sys.modules if "toyframe" in name]:
        del sys.modules[name]


def test_a_fix_holds_inside_its_with_block_and_goes_on_an_error(toyframe):
    original = toyframe.Base.name
    with pytest.raises(ValueError, match=r"^base one$"), distrepro_fixes.apply("toyframe-1"):
        raise ValueError(toyframe.Base().name())
    assert toyframe.Base.name is original


def test_applied_twice_it_patches_once_and_stays_until_both_are_undone(toyframe):
    first, second = distrepro_fixes.apply("toyframe-1"), distrepro_fixes.apply("toyframe-1")
    assert toyframe.Base().name() == "base one"
    first.undo()
    first.undo()
    assert toyframe.Base().name() == "base one"
    second.undo()
    assert toyframe.Base().name() == "base"


def test_fixes_on_one_method_and_on_its_heir_come_and_go_in_any_order(toyframe):
    before = dict(vars(toyframe.Base)), dict(vars(toyframe.Heir))
    for coming, going in itertools.product(itertools.permutations(WORDS), repeat=2):
        handles = {}
        for case_id in (*coming, *going):
            if case_id in handles:
                handles.pop(case_id).undo()
            else:
                handles[case_id] = distrepro_fixes.apply(case_id)
            assert sorted(toyframe.Heir().name().split()) == sorted(["base", *map(WORDS.get, handles)])
        assert (vars(toyframe.Base), vars(toyframe.Heir)) == before


def test_imported_names_of_a_function_follow_it(toyframe):
    script = importlib.import_module("toyframe_user")
    with distrepro_fixes.apply("toyframe-4"):
        late = importlib.import_module("toyframe.late")
        assert {toyframe.send(), toyframe.core.send(), late.send(), script.send()} == {"send_later"}
    assert {toyframe.send(), toyframe.core.send(), late.send(), script.send()} == {"send"}
    assert toyframe.core.send_later() == "send_later"


def test_a_function_that_the_framework_borrowed_is_patched_only_there(toyframe, tmp_path):
    plant_fix(tmp_path / "fixes", "toyframe_7", 'patches.wrap(core, "indent", lambda _: str.upper)')
    with distrepro_fixes.apply("toyframe-7"):
        assert (toyframe.core.indent("a"), textwrap.indent("a", ">")) == ("A", ">a")


def test_a_property_is_wrapped(toyframe):
    with distrepro_fixes.apply("toyframe-5"):
        assert toyframe.Base().size == 2
    assert toyframe.Base().size == 1


@pytest.mark.parametrize(
    ("name", "missing"),
    [("moved", "Base.gone"), ("idle", "what it patches"), ("renamed", "toyframe.core.gone")],
)
def test_a_fix_that_does_not_find_its_place_raises_and_patches_nothing(toyframe, name, missing):
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=f"toyframe-{name} was not applied, as it did not find {missing}"
        ):
            distrepro_fixes.apply(f"toyframe-{name}")
    assert toyframe.send() == "send"


@pytest.mark.parametrize("case_id", ["toyframe-needless", "toyframe-featureless"])
def test_a_release_that_cannot_have_the_bug_gets_no_patch_and_no_error(toyframe, caplog, case_id):
    with caplog.at_level(logging.INFO, "distrepro_fixes"), distrepro_fixes.apply(case_id) as applied:
        assert (applied.case_ids, toyframe.send()) == ((), "send")
        assert caplog.messages == [f"{case_id}: patched nothing, as this release needs none"]


def test_apply_all_holds_what_it_patched_and_names_what_it_left_out(toyframe, caplog):
    patched = tuple(f"toyframe-{number}" for number in range(1, 6))
    with caplog.at_level(logging.INFO, "distrepro_fixes"), distrepro_fixes.apply_all() as applied:
        assert toyframe.Heir().name() == "base one two three"
        assert applied.case_ids == patched
    assert toyframe.Heir().name() == "base"
    assert "toyframe-4: patched toyframe.core.send" in caplog.messages
    *refusals, summary = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    for name, refusal in zip(("idle", "moved", "renamed"), refusals, strict=True):
        assert "left out" in refusal
        assert f"toyframe-{name} was not applied" in refusal
    assert summary == (
        f"distrepro_fixes applied: {', '.join(patched)}; "
        "left out, as these releases need none: toyframe-featureless, toyframe-needless"
    )


def test_a_folder_with_a_frameworks_name_is_not_the_framework(toyframe, tmp_path):
    (tmp_path / "missingframe").mkdir()
    importlib.invalidate_caches()
    with distrepro_fixes.apply_all() as applied:
        assert "missingframe-1" not in applied.case_ids


def test_a_fix_that_fails_half_way_is_named_and_leaves_nothing_patched(toyframe, tmp_path):
    plant_fix(tmp_path / "fixes", "toyframe_7", FIXES["toyframe_1"] + "; core.gone")
    with pytest.raises(AttributeError, match="while applying the fix for toyframe-7"):
        distrepro_fixes.apply_all()
    assert (toyframe.Heir().name(), toyframe.send()) == ("base", "send")


def test_a_missing_framework_comes_with_the_install_command(toyframe):
    with pytest.raises(ModuleNotFoundError, match="not installed: pip install missingframe"):
        distrepro_fixes.apply("missingframe-1")


def test_an_unknown_id_suggests_the_nearest():
    with pytest.raises(ValueError, match=r"no bundled fix for 'datasets-8586'\. Did you mean datasets-8568"):
        distrepro_fixes.apply("datasets-8586")


def test_the_import_is_light_and_a_fix_brings_in_no_test_harness():
    script = """
        import sys, distrepro_fixes
        assert not {"torch", "jax"} & set(sys.modules)
        distrepro_fixes.apply("jax-34249")
        assert not {"pytest", "_pytest", "distrepro"} & set(sys.modules)
        assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
