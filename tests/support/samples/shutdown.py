"""What a spawned process leaves behind when it exits.

A real exit leaves the same, except that its collector may close the file under a gzip or zip writer first.
"""

import atexit
import csv
import ctypes
import gzip
import logging.handlers
import os
import tempfile
import threading
import zipfile
from pathlib import Path

import pytest
import torch.multiprocessing as mp

HERE = Path(__file__).parent
KEPT = []


class Tally:
    """It writes only when it is freed."""

    def __init__(self, file):
        self.file, self.text, self.cycle = file, "", self

    def __del__(self):
        self.file.write(self.text)


REWRITTEN, APPENDED = (HERE / "rewritten").open("w"), (HERE / "appended").open("a")
REWRITTEN.write("import ")
APPENDED.write("import ")
TALLY = Tally((HERE / "tally").open("a"))
SCRATCH = tempfile.NamedTemporaryFile()  # noqa: SIM115


def rows(path):
    with path.open("w") as file:
        yield file.write("done")


def leave_open(rank, folder):
    def opened(name, mode="w"):
        KEPT.append((folder / name).open(mode))
        return KEPT[-1]

    opened("text").write("done")
    opened("binary", "wb").write(b"done")
    KEPT.append(csv.writer((folder / "csv").open("w"), lineterminator=""))
    KEPT[-1].writerow(["done"])
    KEPT.append(gzip.open(folder / "gzip", "wt"))  # noqa: SIM115
    KEPT[-1].write("done")
    KEPT.append(zipfile.ZipFile(folder / "zip", "w"))
    KEPT[-1].writestr("member", "done")
    KEPT.append(rows(folder / "generator"))
    next(KEPT[-1])
    KEPT.append(tempfile.NamedTemporaryFile(dir=folder, prefix="temporary"))  # noqa: SIM115
    Tally(opened("cycle")).text = "done"
    atexit.register(opened("atexit").write, "done")
    threading.Timer(0.1, opened("thread").write, ["done"]).start()

    handler = logging.FileHandler(folder / "logging")
    handler.terminator = ""
    logging.getLogger("left").addHandler(logging.handlers.MemoryHandler(10, target=handler))
    logging.getLogger("left").warning("done")

    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    libc.fputs(b"done", ctypes.c_void_p(libc.fopen(bytes(folder / "c"), b"w")))

    KEPT.append(os.fdopen(os.pipe()[0]))
    threading.Thread(target=KEPT[-1].read, daemon=True).start()


@pytest.mark.parametrize("ending", ["return", "raise"])
def test_what_a_rank_opened(tmp_path, ending):
    if ending == "return":
        mp.spawn(leave_open, (tmp_path,))
    else:
        with pytest.raises(mp.ProcessRaisedException, match="on purpose"):
            mp.spawn(leave_open_and_raise, (tmp_path,))
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    found["gzip"] = gzip.decompress(found["gzip"])
    found["zip"] = zipfile.ZipFile(tmp_path / "zip").read("member")
    names = "text binary csv gzip zip generator cycle atexit thread logging c"
    assert found == dict.fromkeys(names.split(), b"done")


def leave_open_and_raise(rank, folder):
    leave_open(rank, folder)
    raise ValueError("on purpose")


def use_the_imports(rank):
    assert Path(SCRATCH.name).exists()
    for file in (REWRITTEN, APPENDED):
        file.write("rank ")
    TALLY.text = "freed "


def test_what_an_import_opened():
    (HERE / "appended").write_text("")
    for _ in range(2):
        mp.spawn(use_the_imports)
    assert (HERE / "rewritten").read_text() == "import rank "
    assert (HERE / "appended").read_text() == "import rank " * 2
    assert (HERE / "tally").read_text() == "freed " * 2
