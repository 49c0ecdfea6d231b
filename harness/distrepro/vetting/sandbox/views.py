"""A view is the machine's whole file tree, with every change kept in memory. Each run gets one."""

import contextlib
import itertools
import os
import re
import shutil
import stat
from collections.abc import Sequence
from pathlib import PurePath

from distrepro.vetting.sandbox import linux

_DEVICES = ("null", "zero", "full", "random", "urandom")
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
_BOUND = ("/proc", "/sys")
_LARGEST_COPY = 2**20


class Views:
    """Make it in a mount namespace whose real mounts are all read-only. `scratch` is an empty folder.

    An overlay cannot copy up a folder of another user's, so those above `written` are made beforehand.
    """

    def __init__(self, scratch: str, written: Sequence[str]) -> None:
        self._scratch, self._written = scratch, [PurePath(os.path.realpath(each)) for each in written]
        self._real = f"/proc/self/fd/{os.open('/', os.O_PATH)}"
        self._mounts = _mount_points()
        self._numbers = itertools.count()
        self._open: list[str] = []
        self._shared: list[str] = []
        linux.mount("tmpfs", scratch, "tmpfs")

    def move_in(self, shared: Sequence[str]) -> None:
        """Gives this process, and so the zygotes, a view from which the later ones can be entered.

        Those later ones all see this one's changes to the `shared` folders.
        """
        root, folder = self.new(), os.getcwd()
        linux.mount(self._scratch, root + self._scratch, flags=linux.BIND)
        os.chroot(root)
        os.chdir(folder)
        for each in map(os.path.realpath, shared):
            with contextlib.suppress(OSError):  # then no run can write there either
                os.makedirs(each, exist_ok=True)
                self._shared += [] if PurePath(folder).is_relative_to(each) else [each]

    def new(self) -> str:
        home = f"{self._scratch}/{next(self._numbers)}"
        os.mkdir(home)
        linux.mount("tmpfs", home, "tmpfs")
        root = f"{home}/root"
        os.mkdir(root)
        self._cover(PurePath("/"), home)
        for folder in _BOUND:
            linux.mount(self._real + folder, root + folder, flags=linux.BIND | linux.RECURSIVE)
        self._add_devices(home)
        for folder in self._shared:
            os.makedirs(root + folder, exist_ok=True)
            linux.mount(folder, root + folder, flags=linux.BIND | linux.RECURSIVE)
        self._open.append(root)
        return root

    def drop(self, root: str) -> None:
        self._open.remove(root)
        linux.unmount(os.path.dirname(root))

    def bytes_written(self) -> int:
        return sum(shutil.disk_usage(os.path.dirname(root)).used for root in self._open)

    def _cover(self, folder: PurePath, home: str) -> None:
        real, seen = f"{self._real}{folder}", f"{home}/root{folder}"
        below = [each for each in self._mounts if folder in each.parents]
        try:
            self._overlay(folder, home)
            rest = [each for each in below if not any(other in each.parents for other in below)]
        except OSError:
            if not below:  # its file system takes no overlay, or it is closed to this user
                with contextlib.suppress(PermissionError):
                    linux.mount(real, seen, flags=linux.BIND)
                return
            # In a user namespace, a folder with a mount below it cannot be a layer, but its parts can.
            rest = [folder / name for name in _listing(real)]
        for path in rest:
            with contextlib.suppress(
                PermissionError, FileNotFoundError
            ):  # the script could not read it either
                self._add(path, home)

    def _add(self, path: PurePath, home: str) -> None:
        real, seen = f"{self._real}{path}", f"{home}/root{path}"
        try:
            facts = os.lstat(real)
        except OSError:  # such as the mount of a server that has gone
            return
        if stat.S_ISLNK(facts.st_mode):
            os.symlink(os.readlink(real), seen)
        elif stat.S_ISDIR(facts.st_mode):
            os.makedirs(seen, exist_ok=True)
            if str(path) not in (*_BOUND, "/dev"):
                self._cover(path, home)
        elif stat.S_ISREG(facts.st_mode) and facts.st_size <= _LARGEST_COPY:
            shutil.copy2(real, seen)
        elif stat.S_ISREG(facts.st_mode):
            _bind_file(real, seen)

    def _overlay(self, folder: PurePath, home: str) -> None:
        layer = f"{home}/{next(self._numbers)}"
        os.makedirs(f"{layer}/work")
        parents = {part for each in self._written for part in (each, *each.parents) if folder in part.parents}
        for part in sorted({folder, *parents}):
            if os.path.isdir(real := f"{self._real}{part}"):
                upper = os.path.normpath(f"{layer}/upper/{part.relative_to(folder)}")
                os.mkdir(upper)
                os.chmod(upper, os.stat(real).st_mode | stat.S_IRWXU)
        # By descriptor, since a comma or a colon in a name would be read as an option.
        fds = [os.open(path, os.O_PATH) for path in (f"{self._real}{folder}", layer)]
        lower, own = (f"/proc/self/fd/{fd}" for fd in fds)
        try:
            options = f"lowerdir={lower},upperdir={own}/upper,workdir={own}/work,userxattr"
            linux.mount("overlay", f"{home}/root{folder}", "overlay", options=options)
        finally:
            for fd in fds:
                os.close(fd)

    def _add_devices(self, home: str) -> None:
        """No disk, terminal or GPU is among them."""
        folder = f"{home}/root/dev"
        linux.mount("tmpfs", folder, "tmpfs")
        for name in _DEVICES:
            _bind_file(f"{self._real}/dev/{name}", f"{folder}/{name}")
        for name, number in _STREAMS.items():
            os.symlink(f"/proc/self/fd{number}", f"{folder}/{name}")
        self._add(PurePath("/dev/shm"), home)


def _bind_file(real: str, seen: str) -> None:
    os.close(os.open(seen, os.O_CREAT))
    linux.mount(real, seen, flags=linux.BIND)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except PermissionError:
        return []


def _mount_points() -> list[PurePath]:
    with open("/proc/self/mountinfo", "rb") as listing:
        escaped = {line.split()[4] for line in listing}
    names = (re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), name) for name in escaped)
    return sorted(PurePath(os.fsdecode(name)) for name in names)
