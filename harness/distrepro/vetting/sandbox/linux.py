"""The system calls that Python 3.11 lacks. Each raises OSError."""

import ctypes
import fcntl
import os
import signal
import socket
import struct

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
NO_PROGRAMS = 2 | 4 | 8  # nosuid, nodev and noexec

_DETACH = 2
_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE = 442, -100, 0x8000
_SET_PDEATHSIG, _CAPBSET_DROP, _SET_NO_NEW_PRIVS, _CAP_AMBIENT, _AMBIENT_RAISE = 1, 24, 38, 47, 2
_CAPABILITIES_VERSION = 0x20080522
_CHROOT = 18
_OVER_FILES = (0, 1, 3, 4)  # root keeps these, so that it can read what it could before
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object) -> None:
    wide = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if getattr(_libc, name)(*wide):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def unshare(namespaces: int) -> None:
    _call("unshare", namespaces)


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, os.fsencode(options))


def unmount(target: str) -> None:
    _call("umount2", os.fsencode(target), _DETACH)


def make_read_only(target: str) -> None:
    """With all that is mounted below it."""
    change = struct.pack("4Q", 1, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, _CURRENT_FOLDER, os.fsencode(target), _AT_RECURSIVE, change, len(change))


def start_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def die_with_parent() -> None:
    _call("prctl", _SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def pass_on_only_chroot() -> None:
    """The programs that this process starts can enter a view, but cannot mount or unmount."""
    with open("/proc/sys/kernel/cap_last_cap") as last:
        for capability in set(range(int(last.read()) + 1)) - {_CHROOT, *_OVER_FILES}:
            _call("prctl", _CAPBSET_DROP, capability, 0, 0, 0)
    header, sets = _capabilities()
    sets[2], sets[5] = 1 << _CHROOT, 0
    _call("capset", header, sets)
    _call("prctl", _CAP_AMBIENT, _AMBIENT_RAISE, _CHROOT, 0, 0)
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def enter(root: str) -> None:
    """For good, and in the same folder of that tree."""
    folder = os.getcwd()
    os.chroot(root)
    os.chdir(folder)
    header, sets = _capabilities()
    for index in range(3):
        sets[index] &= ~(1 << _CHROOT)
    _call("capset", header, sets)


def _capabilities() -> tuple[object, "ctypes.Array[ctypes.c_uint32]"]:
    """The effective, permitted and inheritable sets: their low words, and then their high ones."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    return header, sets
