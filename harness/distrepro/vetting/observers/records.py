"""Notes what a script keeps: the checkpoints that it saves and loads, and the values that it tracks."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap, wrap_everywhere
from distrepro.vetting.notes import Loaded, Saved, Tracked
from distrepro.vetting.on_ranks.callers import user_line
from distrepro.vetting.on_ranks.state import RankState

_LIGHTNING = "trainer.connectors.logger_connector.logger_connector"


def install(state: RankState) -> None:
    def save(write: Any, /, *arguments: Any, **keywords: Any) -> Any:
        content, place = [*arguments, *keywords.values()][:2]
        name = place if isinstance(place, str | os.PathLike) else getattr(place, "name", "")
        path = os.path.realpath(name) if name and not isinstance(name, int) else ""
        state.tell(Saved("" if path == os.devnull else path, user_line(), _has_optimizer(content)))
        return write(*arguments, **keywords)

    def load(read: Any, /, *arguments: Any, **keywords: Any) -> Any:
        state.tell(Loaded(user_line()))
        return read(*arguments, **keywords)

    def track(log: Any, /, *arguments: Any, **keywords: Any) -> Any:
        state.tell(Tracked(" ".join(map(_as_text, [*arguments[1:3], *keywords.values()]))))
        return log(*arguments, **keywords)

    def track_lightning(finish: Any, connector: Any, /, *arguments: Any) -> Any:
        state.tell(Tracked(_as_text(connector.callback_metrics)))
        return finish(connector, *arguments)

    def watch_safetensors(module: Any) -> None:
        wrap_everywhere(module, "save_file", save)
        wrap_everywhere(module, "load_file", load)

    def watch(owner: str, name: str, wrapper: Any, module: Any) -> None:
        wrap(getattr(module, owner), name, wrapper)

    wrap(torch, "save", save)
    wrap(torch, "load", load)
    when_imported("safetensors.torch", watch_safetensors)
    for package in ("torch.utils.tensorboard", "tensorboardX"):
        when_imported(package, partial(watch, "SummaryWriter", "add_scalar", track))
    when_imported("accelerate.accelerator", partial(watch, "Accelerator", "log", track))
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(
            f"{package}.{_LIGHTNING}",
            partial(watch, "_LoggerConnector", "log_eval_end_metrics", track_lightning),
        )


def _has_optimizer(content: Any, depth: int = 0) -> bool:
    if not isinstance(content, Mapping) or depth > 2:
        return False
    return "param_groups" in content or any(_has_optimizer(each, depth + 1) for each in content.values())


def _as_text(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{name}={_as_text(each)}" for name, each in value.items())
    return str(value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value)[:200]
