import http.server
import shlex
import socket
import subprocess
import sys
import threading

import pytest

REFUSALS = {
    "matrix toyy": "Did you mean toy?",
    "matrix 'not a name'": "is not the name of a package",
    "matrix nothing --script report.py --symptom BUG": "unknown package 'nothing'",
    "matrix toy --versions '>5'": "no release of toy matches >5: the index has 1.0 to 1.1",
    "matrix toy --versions newest": "is not a version specifier",
    "matrix toy --versions 1.0 --git .": "either --versions or --git",
    "matrix toy --git missing": "cannot fetch the git repository 'missing'",
    "matrix toy --git ''": "cannot fetch the git repository",
    "matrix toy --case toy-2": "Did you mean toy-1?",
    "matrix toy --script report.py --symptom '('": "is not a regular expression",
    "matrix toy --script report.py": "--script and --symptom go together",
    "matrix toy --script report.py --symptom BUG --case toy-1": "either --case or --script",
    "matrix toy --script missing.py --symptom BUG": "cannot read missing.py",
    "matrix toy --script large.py --symptom BUG": "larger than the limit of 1 MiB",
    "matrix toy --with '>>1'": "is not a requirement",
    "matrix toy --with toy==1.0": "--with cannot name toy",
    "matrix toy --with 'helper @ file:///missing/helper'": "is not a file",
    "matrix toy --shard 0/2": "--shard takes I/N",
    "matrix toy --shard 3/2": "--shard takes I/N",
    "matrix toy --shard 1/2 --search": "cannot go with --shard",
    "matrix toy --nproc 0": "from 1 to 64",
    "matrix toy --jobs 0": "1<=x<=64",
    "matrix toy --timeout nan": "--timeout must be a positive number",
    "matrix toy --json report.py/out.json": "cannot write report.py/out.json",
    "matrix toy --record": "not a bundled case",
    "matrix toy --record --git .": "--record is for cases on releases",
    "matrix toy --record --recorded cut": "is cut short",
    "matrix toy --versions '<1.HUGE'": "more than 4,300 digits",
    "repro toy-2": "Did you mean toy-1?",
    "repro toy-1 --recorded missing": "does not exist",
    "repro toy-1 --recorded newer": "upgrade distrepro",
    "nightly relases": "Did you mean releases?",
    "nightly toy --source toy": "--source takes NAME=LOCATION",
    "nightly toy --source toyy=.": "Did you mean toy?",
    "nightly toy --source toy=missing": "cannot fetch the git repository",
}


@pytest.mark.parametrize("command", REFUSALS)
def test_bad_input_gets_a_message_and_runs_nothing(quick, command):
    quick.index.publish_toys("bad", "good")
    quick.write("report.py", "import toy")
    quick.write("large.py", "#" * (2**20 + 1))
    quick.write("cut/toy.json", '{"format": 1, "res')
    quick.write("newer/toy.json", '{"format": 2}')
    outcome = quick.distrepro(*shlex.split(command.replace("HUGE", "9" * 5000)))
    assert (outcome.status, quick.runs) == (2, [])
    assert REFUSALS[command] in outcome.output


def test_an_unreachable_index_is_named_without_its_password_and_earlier_output_stays(quick, monkeypatch):
    earlier = quick.write("earlier.json", "earlier results")
    with socket.socket() as reserved:  # bound and not listening, so it refuses
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}/simple"
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@{address}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        outcome = quick.distrepro("matrix", "toy", "--json", earlier)
    assert outcome.status == 2
    assert f"cannot read the index at http://{address}/toy/" in outcome.output
    assert "secret" not in outcome.output
    assert earlier.read_text() == "earlier results"


def test_an_index_behind_a_password_is_used_and_the_password_is_never_stored(quick, monkeypatch):
    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == "Basic bWU6c2VjcmV0":
                return super().send_head()
            return self.send_error(401)

        def log_message(self, *arguments):
            pass

    quick.index.publish_toys("bad")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        outcomes = []
        for password in ("wrong", "secret"):
            monkeypatch.setenv("PIP_INDEX_URL", f"http://me:{password}@127.0.0.1:{server.server_port}/index")
            outcomes.append(quick.record())
        server.shutdown()
    assert (outcomes[0].status, "HTTP 401" in outcomes[0].output) == (2, True)
    assert outcomes[1].verdicts() == {"1.0": "affected"}
    stored = [*quick.cache.rglob("*.json"), quick.recorded / "toy.json"]
    assert not [path for path in stored if "secret" in path.read_text()]


def test_an_unusable_cache_folder_is_named(quick, monkeypatch):
    monkeypatch.setenv("DISTREPRO_CACHE_DIR", str(quick.write("a file", "") / "cache"))
    outcome = quick.distrepro("matrix", "toy")
    assert (outcome.status, "Set DISTREPRO_CACHE_DIR" in outcome.output) == (2, True)


def with_open_files(option, limit, command):
    shell = f"ulimit {option} {limit} && exec {shlex.quote(sys.executable)} -m distrepro {command}"
    return subprocess.run(["sh", "-c", shell], capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("limit", "command"), [(16, "check"), (24, "matrix toy"), (32, "nightly releases")])
def test_too_few_open_files_are_refused_with_the_number_needed(sandbox, limit, command):
    sandbox.index.publish_toys("bad")
    done = with_open_files("-n", limit, f"{command} --case toy-1")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(
        f"error: too few open files: the limit is {limit}, and a run on 2 ranks needs"
    )


@pytest.mark.parametrize(("option", "limit"), [("-Sn", 16), ("-n", 64)], ids=["soft", "hard"])
def test_a_low_limit_is_raised_or_fewer_releases_run_at_once(sandbox, option, limit):
    sandbox.index.publish_toys("bad", "good")
    sandbox.write("report.py", "import toy\nassert toy.total([1, 2, 4]) == 7, 'BUG'")
    done = with_open_files(option, limit, "matrix toy --script report.py --symptom BUG --jobs 4")
    assert "affected 1.0, fixed in 1.1" in done.stdout
    assert ("running 1 at a time, not 4" in done.stderr) == (option == "-n")
