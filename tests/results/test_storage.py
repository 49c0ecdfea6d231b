import itertools
import json
from pathlib import Path

import pytest

from distrepro.results import storage
from distrepro.results.merging import merge
from distrepro.results.model import Obstacle, Result

pytestmark = pytest.mark.usefixtures("own_catalog")

FILES = Path(__file__).with_name("files")  # format 1 is released: never edit these
DESIGN = (FILES / "design.json").read_text()


def test_the_first_format_opens():
    detail = "rank 0 failed: AssertionError: fragment start 1 should be < fragment_end 1"
    expected = Result("deepspeed-8298", "deepspeed", "0.19.5", 2, "affected", "holds", detail)
    assert storage.load(FILES / "design.json") == [expected]


@pytest.mark.parametrize("name", ["design.json", "unknown-fields.json"])
def test_a_stored_file_passes_through_whole_and_gives_every_report(command, name):
    assert json.loads(command(str(FILES / name), "--format", "json").stdout) == json.loads(
        (FILES / name).read_text()
    )
    for form in ("markdown", "html", "osv"):
        assert command(str(FILES / name), "--format", form, "--output", form).exit_code == 0


@pytest.mark.parametrize(
    ("stored", "obstacle"),
    [
        ("not-installed", Obstacle.NOT_INSTALLED),
        ("world-size", Obstacle.WORLD_SIZE),
        ("no-gpu", Obstacle.NO_GPU),
        ("import", Obstacle.IMPORT),
        ("build", Obstacle.BUILD),
        ("one of a later release", Obstacle.NONE),
        (["import"], Obstacle.NONE),
    ],
)
def test_any_stored_obstacle_opens_and_is_written_as_it_came(stored, obstacle):
    entry = {**json.loads(DESIGN)["results"][0], "obstacle": stored}
    result = Result.from_json(entry)
    assert result.obstacle is obstacle
    assert json.loads(storage.dumps([result]))["results"] == [entry]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_opens(encoding):
    Path("in.json").write_text(DESIGN, encoding, newline="\r\n")
    assert storage.load(Path("in.json")) == storage.load(FILES / "design.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DESIGN[:-30], "in.json is cut short"),
        ("", "in.json is cut short"),
        (DESIGN.replace('"format": 1', '"format": 2'), "newer than 1; upgrade distrepro"),
        ("[]", "not a results file"),
        (DESIGN.replace('"affected"', '"fine"'), 'result 1 has a "verdict" that is none of'),
        (DESIGN.replace('"0.19.5"', "0.19"), 'result 1 has a "version" of the wrong type'),
    ],
)
def test_a_bad_file_leaves_the_earlier_report_intact(command, text, message):
    Path("in.json").write_text(text)
    Path("out").write_text("earlier")
    outcome = command(str(FILES / "design.json"), "in.json", "--format", "json", "--output", "out")
    assert (outcome.exit_code, Path("out").read_text()) == (2, "earlier")
    assert message in outcome.stderr


@pytest.mark.parametrize("kind", ["json", "markdown", "html", "osv"])
def test_a_version_too_long_to_order_still_opens(command, kind):
    Path("in.json").write_text(DESIGN.replace("0.19.5", "9" * 5000))
    outcome = command("in.json", "--format", kind, "--output", "out")
    assert outcome.exit_code == 0
    assert kind != "json" or "9" * 5000 in Path("out").read_text()


def test_an_oversized_file_is_refused_with_the_limit(command):
    with open("big.json", "wb") as file:
        file.truncate(storage.MAX_FILE_BYTES + 1)
    assert "limit of 64 MiB" in command("big.json").stderr


def test_a_report_never_replaces_its_results(command):
    Path("in.json").write_text(DESIGN)
    assert command("in.json", "--format", "html", "--output", "./in.json").exit_code == 2
    assert Path("in.json").read_text() == DESIGN


def test_with_no_file_it_reports_the_recorded_results(command, history):
    assert "no recorded results" in command().stderr
    storage.save(Path("recorded/deepspeed.json"), history("AN"))
    assert "affected 1.0, fixed in 1.1" in command().stdout


def test_overlapping_shards_merge_alike_in_any_order(command, history):
    whole = history("AAAAAAAAAANN")
    for name, shard in zip("abc", (whole[0::2], whole[1::2], whole[:3]), strict=True):
        storage.save(Path(name), shard, shard=name)
    for names in itertools.permutations("abc"):
        outcome = command(*names, "--format", "json")
        assert outcome.stdout == storage.dumps(whole)
        assert 'disagree on "shard"' in outcome.stderr


@pytest.mark.parametrize(
    ("other", "kept"),
    [
        ({"verdict": "affected"}, True),
        ({"verdict": "affected", "inferred": True}, False),
        ({"verdict": "affected", "inferred": True, "world_size": 3}, True),
        ({"verdict": "inconclusive", "date": "2026-01-01"}, False),
        ({"verdict": "inconclusive", "date": "2026-01-02"}, True),
        ({"verdict": "inconclusive", "date": "2026-01-02", "obstacle": Obstacle.BUILD}, False),
        ({"verdict": "inconclusive", "date": "2026-01-03", "obstacle": Obstacle.BUILD}, True),
        ({"verdict": "inconclusive", "date": "2026-01-01", "environment": {"backend": "nccl"}}, True),
    ],
)
def test_a_run_replaces_only_an_inference_or_an_earlier_failure(result, other, kept):
    run = result(verdict="not-affected", date="2026-01-02", environment={"backend": "gloo"})
    merged = merge([result(**other), run])
    assert run in merged
    assert (result(**other) in merged) == kept


def test_spellings_of_one_package_merge(result):
    assert merge([result(package="DeepSpeed"), result()]) == [result()]


def test_builds_of_one_release_merge_and_share_a_column(result, report):
    run = result("1.0+cpu", "not-affected")
    assert merge([result("1.0", inferred=True), run]) == [run]
    assert "| affected 1.0, open as of 1.0 |" in report([run, result("1.0")], "markdown").read_text()
