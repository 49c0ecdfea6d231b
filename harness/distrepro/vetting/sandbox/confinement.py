"""Runs a function in new namespaces. All that it starts ends with it, and with the caller."""

import os
import pickle
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from distrepro.errors import UserError
from distrepro.vetting.sandbox import linux
from distrepro.vetting.sandbox.views import Views

Value = TypeVar("Value")


class NoSandbox(Exception):
    """This machine does not allow one. The function has not run."""


def confined(work: Callable[[Views], Value], network: bool, written: Sequence[str]) -> Value:
    """`work` starts in a view of its own. `written` are the folders that a script is likely to write in."""
    if sys.platform != "linux":
        raise NoSandbox("it needs Linux")
    with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
        reading, writing = os.pipe()
        with open(reading, "rb") as replies:
            with open(writing, "wb") as reply:
                if not (child := os.fork()):
                    _serve(work, network, written, os.path.realpath(scratch), reply)
            try:
                data = replies.read()
            finally:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    if not data:
        raise UserError("the sandbox was killed, perhaps for want of memory. Try a lower --memory.")
    value, error = pickle.loads(data)
    if error:
        raise error
    return value  # type: ignore[no-any-return]


def _serve(
    work: Callable[[Views], object], network: bool, written: Sequence[str], scratch: str, reply: BinaryIO
) -> None:
    try:
        signal.signal(signal.SIGINT, lambda *_: None)  # the caller hears it too, and kills this process
        try:
            views = _confine(network, written, scratch)
        except OSError as error:
            raise NoSandbox(str(error.strerror)) from error
        reply.write(pickle.dumps((work(views), None)))
    except Exception as error:
        error.add_note(traceback.format_exc())
        reply.write(pickle.dumps((None, error)))
    finally:
        try:
            reply.flush()
        finally:
            os._exit(0)


def _confine(network: bool, written: Sequence[str], scratch: str) -> Views:
    """Returns in a child, which is the first process of the new namespace."""
    namespaces = linux.NEW_MOUNTS | linux.NEW_PIDS | linux.NEW_IPC | (0 if network else linux.NEW_NETWORK)
    try:
        linux.unshare(namespaces)  # a user namespace would keep root from other users' files
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        linux.unshare(namespaces | linux.NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    linux.die_with_parent()
    if first := os.fork():
        os.waitpid(first, 0)
        os._exit(0)
    linux.die_with_parent()
    linux.mount("none", "/", flags=linux.RECURSIVE | linux.PRIVATE)
    linux.make_read_only("/")
    linux.mount("proc", "/proc", "proc", linux.NO_PROGRAMS)  # the old one leads to other processes' files
    linux.mount("/proc/sys", "/proc/sys", flags=linux.BIND)
    linux.make_read_only("/proc/sys")
    if not network:
        linux.start_loopback()
    views = Views(scratch, [*written, *(caches := _download_caches())])
    views.move_in(caches)
    if not os.access(os.curdir, os.W_OK) and not os.access(tempfile.gettempdir(), os.W_OK):
        raise OSError(0, "overlay file systems cannot be mounted")
    linux.pass_on_only_chroot()
    return views


def _download_caches() -> list[str]:
    """What one run has downloaded or tokenized, the next need not."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    usual = {"HF_HOME": f"{home}/huggingface", "TORCH_HOME": f"{home}/torch"}
    return [os.path.expanduser(os.environ.get(name) or folder) for name, folder in usual.items()]
