"""Tells the user's code from libraries. All but the known libraries is the user's, wherever it lies."""

import os
import sys
from collections.abc import Iterator
from types import FrameType

LIBRARIES = frozenset(
    {
        *("torch", "torchaudio", "torchdata", "torchvision", "torchao", "functorch", "triton", "numpy"),
        *("accelerate", "datasets", "diffusers", "evaluate", "huggingface_hub", "peft", "safetensors"),
        *("transformers", "trl", "sentence_transformers", "timm", "kernels", "bitsandbytes", "deepspeed"),
        *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "torchmetrics"),
        *("ignite", "webdataset", "einops", "tqdm", "rich", "typing_extensions", "fsspec"),
        *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "swanlab", "trackio", "tensorboard"),
        *("distrepro", "distrepro_fixes"),
    }
)
_STANDARD = os.path.dirname(os.__file__) + os.sep
_is_users: dict[str, bool] = {}


def is_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file not in _is_users:
        root = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_standard = file.startswith(_STANDARD) and "-packages" not in file
        is_beside_script = file.startswith((f"{sys.path[0]}/{root}.", f"{sys.path[0]}/{root}/"))
        is_library = root in LIBRARIES and not is_beside_script
        _is_users[file] = not (is_standard or is_library or file.startswith("<") or _is_ours(file))
    return _is_users[file]


def _is_ours(file: str) -> bool:
    return file.startswith(os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def user_line() -> str:
    frame = next(filter(is_users, frames()), None)
    return f"{os.path.abspath(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def is_called_by_user() -> bool:
    """The function that asks this was called by the user's code itself."""
    files = ((frame, frame.f_code.co_filename) for frame in frames())
    return is_users(next(frame for frame, file in files if not _is_ours(file) and "_abc" not in file))


def is_called_within(*modules: str) -> bool:
    """One of these is on the stack, with none of the user's code in between."""
    for frame in frames():
        if is_users(frame):
            break
        if str(frame.f_globals.get("__name__")).startswith(modules):
            return True
    return False
