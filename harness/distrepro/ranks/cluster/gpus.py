"""Which GPUs there are, and leases on them that hold between processes."""

import contextlib
import functools
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from distrepro.errors import UserError

_RETRY_SECONDS = 0.05
_MIG = "MIG-"
_ROCM_DEVICE = "/dev/kfd"


class NoGpus(UserError):
    """NCCL was asked for, and cannot be had."""


def visible_devices() -> list[str]:
    """The UUIDs of the GPUs that CUDA_VISIBLE_DEVICES allows. A lease on one means the same to every run."""
    return [device for device in _allowed_devices() if not device.startswith(_MIG)]  # NCCL cannot use those


def can_see_any() -> bool:
    """Also those that distrepro does not use."""
    return bool(_allowed_devices() or _passed_over())


def variables_for(leased: Sequence[str]) -> dict[str, str]:
    """What shows a rank these GPUs alone. By number, since DeepSpeed 0.18.7 to 0.19.5 fails on a UUID."""
    installed = _installed_devices(os.environ.get("PATH", ""))
    if any(device.startswith(_MIG) for device in installed):  # CUDA then counts otherwise than nvidia-smi
        return {"CUDA_VISIBLE_DEVICES": ",".join(leased)}
    numbers = [str(installed.index(device)) for device in leased]
    # Left alone, CUDA numbers the fastest GPU first.
    return {"CUDA_VISIBLE_DEVICES": ",".join(numbers), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _allowed_devices() -> list[str]:
    installed = _installed_devices(os.environ.get("PATH", ""))
    if (allowed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(installed)
    visible = []
    for name in map(str.strip, allowed.split(",")):
        if name.isdigit():
            matches = list(installed[int(name) : int(name) + 1])
        else:
            named = [each for each in installed if name and each.removeprefix(_MIG).startswith(name)]
            matches = [name] if name.startswith(_MIG) else named
        if len(matches) != 1:
            break  # as CUDA does
        visible += matches
    return list(dict.fromkeys(visible))


@functools.cache
def _installed_devices(search_path: str) -> tuple[str, ...]:
    """A GPU that is split by MIG gets a name like those of its parts."""
    command = ["nvidia-smi", "--query-gpu=uuid,mig.mode.current", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    rows = [line.partition(",") for line in listing.splitlines() if line.startswith("GPU-")]
    return tuple((_MIG if "Enabled" in mode else "") + uuid.strip() for uuid, _, mode in rows)


@functools.cache
def has_nccl(python: str) -> bool:
    probe = "import torch; assert torch.distributed.is_nccl_available() and torch.cuda.is_available()"
    return subprocess.run([python, "-P", "-c", probe], capture_output=True, check=False).returncode == 0


def choose_backend(python: str, requested: str, world_size: int, note: Callable[[str], None]) -> str:
    if requested == "gloo":
        return "gloo"
    count, passed_over = len(visible_devices()), _passed_over()
    if count < world_size:
        reason = f"{world_size} ranks need {world_size} GPUs, and {count} can be seen{passed_over}"
    elif not has_nccl(python):
        reason = "this build of torch cannot use NCCL"
    else:
        return "nccl"
    if requested == "nccl":
        raise NoGpus(f"cannot use NCCL: {reason}")
    if count or passed_over:
        note(f"using gloo on CPU: {reason}")
    return "gloo"


def _passed_over() -> str:
    if any(device.startswith(_MIG) for device in _allowed_devices()):
        return " (NCCL does not support MIG devices)"
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return " (distrepro does not use AMD's GPUs)" if os.path.exists(_ROCM_DEVICE) and not is_hidden else ""


def backend_for(python: str, requested: str, world_size: int) -> str:
    """The backend that a run would ask for, without a word to the user."""
    try:
        return choose_backend(python, requested, world_size, lambda line: None)
    except NoGpus:
        return requested


@contextlib.contextmanager
def lease(devices: Sequence[str], count: int, note: Callable[[str], None]) -> Iterator[list[str]]:
    """Hold `count` of `devices`. The kernel frees them if this process is killed.

    A run takes all that it needs or none, so no two can wait for each other.
    """
    from filelock import FileLock, Timeout

    if count > len(devices):
        raise NoGpus(f"cannot use NCCL: {count} ranks need {count} GPUs, and {len(devices)} can be seen")
    folder = _lock_folder()
    while True:
        with contextlib.ExitStack() as held:
            taken: list[str] = []
            with FileLock(folder / "choosing.lock", mode=0o666):
                for device in devices:
                    lock = FileLock(folder / f"{quote(device, safe='')}.lock", mode=0o666, thread_local=False)
                    if len(taken) < count:
                        with contextlib.suppress(Timeout):
                            held.enter_context(lock.acquire(blocking=False))
                            taken.append(device)
                if len(taken) < count:
                    held.close()
            if len(taken) == count:
                yield taken
                return
        note(f"waiting for {count} free GPUs: other runs hold them")
        time.sleep(_RETRY_SECONDS)


def _lock_folder() -> Path:
    """One for the whole machine, and open to all its users. TMPDIR often differs from job to job."""
    folder = Path(os.environ.get("DISTREPRO_GPU_LOCKS", "/tmp/distrepro-gpu-locks"))
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o777)
    return folder
