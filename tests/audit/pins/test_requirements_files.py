import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrepro.audit.pins import read_pins
from distrepro.audit.pins.requirements import MAX_DEPTH, Reader
from distrepro.errors import UserError
from distrepro.files import MAX_TEXT_BYTES


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed==0.19.5",
        "  DeepSpeed == 0.19.5  # not deepspeed==0.19.6",
        "deepspeed (==0.19.5)",
        "deepspeed===0.19.5",
        "deepspeed==v0.19.5",
        "deepspeed>=0.19,==0.19.5",
        "deepspeed[autotuning, sd]==0.19.5",
        "deepspeed==0.19.5 ; sys_platform == 'win32' and python_version < '3.0'",
        "deepspeed==0.19.5 --hash=sha256:ab\t--hash sha256:cd",
        "deepspeed==0.19.5 \\\n  --hash=sha256:ab \\\n  # via x\nnumpy",
        "deep\\\nspeed==0.19.5 \\",
        "# a comment is not continued \\\ndeepspeed==0.19.5",
        "deepspeed==0.19.5 --config-settings a=b",
        "--index-url https://example.org/simple\n--pre\n-f ./wheels\n-i x\n-e .[dev]\ndeepspeed==0.19.5",
        "distro-info==0.23ubuntu1\npython-debian===0.1.36ubuntu1\ndeepspeed==0.19.5",
        "deepspeed-mii==0.3.0\ndeepspeed_kernels==0.0.1\ndeepspeed==0.19.5",
        "deepspeed==0.19.5\n\n[notice] A new release of pip is available: 24.0 -> 25.0",
        "./wheels/deepspeed-0.19.5-py3-none-any.whl",
        "deepspeed-0.19.5.tar.gz",
        "deepspeed @ https://example.org/deepspeed-0.19.5.tar.gz#sha256=ab",
        "deepspeed==0.19.5\ndeepspeed==0.19.5",
    ],
)
def test_a_pin_is_found_however_it_is_written(deepspeed_in, text):
    assert deepspeed_in("requirements.txt", text) == ["0.19.5"]


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed @ git+https://example.org/fork.git@v0.19.6",
        "deepspeed@git+https://example.org/fork.git",
        "-e git+https://example.org/fork.git@abc#egg=deepspeed",
        "git+https://example.org/org/DeepSpeed.git@feature/x",
        "git+ssh://git@example.org/org/DeepSpeed@v0.19.6",
        "git+ssh://git@example.org/org/DeepSpeed@feature/x",
        "git+ssh://git@example.org/org/DeepSpeed",
        "https://example.org/org/DeepSpeed/archive/refs/tags/v0.19.6.zip",
        "--editable=../DeepSpeed/",
        "third_party/DeepSpeed[sd]",
        "# Editable install with no version control (deepspeed==0.19.6)\n-e /src/fork",
        "deepspeed==0.19.6\n-e ./DeepSpeed",
        "deepspeed==0.19.x",
    ],
)
def test_what_is_no_release_is_never_taken_for_one(deepspeed_in, text):
    assert deepspeed_in("requirements.txt", text) == ["unreleased"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(deepspeed_in, encoding, newline):
    text = "deepspeed==0.19.5 \\\n --hash=sha256:ab\n# caf\xe9 \u2026 x\n".replace("\n", newline)
    assert deepspeed_in("requirements.txt", text.encode(encoding)) == ["0.19.5"]


@pytest.mark.parametrize(
    "line",
    ["-r sub/a.txt", "-rsub/a.txt", "--requirement=sub/a.txt", '--requirem "sub/a.txt"', r"-r sub\a.txt"],
)
def test_includes_are_relative_to_the_file_that_names_them(write, line):
    write("sub/a.txt", "-r b.txt")
    write("sub/b.txt", "\ndeepspeed==0.19.5".encode("utf-16"))
    assert [pin.where for pin in read_pins(write("requirements.txt", line))] == ["sub/b.txt:2"]


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ("deepspeed==0.19.6", ["0.19.6"]),
        ("deepspeed<0.19", [">=0.14,<0.19"]),
        # It binds only some machines, so the range stands for the others.
        ("deepspeed==0.19.6; python_version > '3.11'", [">=0.14", "0.19.6"]),
    ],
)
def test_constraints_narrow_a_range(deepspeed_in, write, constraints, expected):
    write("constraints.txt", constraints)
    assert deepspeed_in("requirements.txt", "deepspeed>=0.14\n-c constraints.txt") == expected


def test_variables_are_expanded_as_pip_does(deepspeed_in, monkeypatch):
    monkeypatch.setenv("DS_VERSION", "0.19.5")
    assert deepspeed_in("requirements.txt", "deepspeed==${DS_VERSION}") == ["0.19.5"]
    monkeypatch.delenv("DS_VERSION")
    with pytest.raises(UserError, match="expected DS_VERSION to be set"):
        deepspeed_in("requirements.txt", "deepspeed==${DS_VERSION}")


def test_a_file_included_by_many_routes_is_read_once(write):
    for level in range(40):  # 2**40 routes
        write(f"{level}.txt", f"-r {level + 1}.txt\n-r ./{level + 1}.txt")
    write("40.txt", "deepspeed")
    assert len(read_pins(Path("0.txt"))) == 1


def test_a_cycle_is_named(write, audit):
    write("sub/b.txt", "-r ../a.txt")
    outcome = audit(write("a.txt", "-r sub/b.txt"))
    assert outcome.exit_code == 2
    assert "sub/b.txt:1: the files include each other in a cycle (a.txt -> sub/b.txt -> " in outcome.stderr


def test_the_depth_of_includes_is_limited(write):
    for level in range(MAX_DEPTH + 1):
        write(f"{level}.txt", f"-r {level + 1}.txt")
    with pytest.raises(UserError, match=f"limit of {MAX_DEPTH}"):
        read_pins(Path("0.txt"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("numpy\ndeepspeed=0.19.5", "r.txt:2: cannot read `deepspeed=0.19.5`"),
        ("deepspeed 0.19.5", "cannot read"),
        ("numpy==1 deepspeed==0.19.5", "cannot read"),
        ("- deepspeed==0.19.5", "cannot read"),
        ("--pre deepspeed==0.19.5", "cannot read"),
        ("-r", "a value after -r"),
        ("-r 'a", "a closing quote"),
        ("-r gone.txt", "r.txt:1: cannot read gone.txt"),
        ("-r https://user:secret@example.org/r.txt", "`https://example.org/r.txt`; expected a local file"),
        ("\x1b]0;title\x07", r"\x1b]0;title\x07"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not text"),
        (b"numpy==1\n" + "deepspeed==0.19.5".encode("utf-16"), "mixes encodings"),
        (codecs.BOM_UTF16_LE + b"d\0e", "cannot read"),
        pytest.param("x" * 10_001, "limit of 10000 characters", id="long entry"),
        pytest.param("\n".join(f"deepspeed!={n}" for n in range(201)), "limit of 200 pins", id="many pins"),
    ],
)
@pytest.mark.usefixtures("own_catalog")
def test_bad_input_is_refused_with_its_place(write, audit, content, message):
    outcome = audit(write("r.txt", content))
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert message in outcome.stderr


def test_an_oversized_file_is_refused_with_the_limit(audit):
    with open("big.txt", "wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    assert "larger than the limit of 16 MiB" in audit("big.txt").stderr


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.sampled_from([*"-e@;[]()#\\/.' =<~\n", "deepspeed", "1.0", "git+", "://", ".whl", "${A}"]))
)
def test_any_text_gives_pins_or_a_message_with_its_line(pieces):
    try:
        places = [pin.where for pin in Reader().pins(Path("r.txt"), "".join(pieces))]
    except UserError as error:
        places = [str(error)]
    assert all(place.startswith("r.txt:") for place in places)
