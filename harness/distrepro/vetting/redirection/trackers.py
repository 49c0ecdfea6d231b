"""Keeps experiment trackers and pushes to the Hub off, even where the script may use the network."""

import concurrent.futures
import os
from typing import Any

from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import replace_everywhere, wrap
from distrepro.vetting.redirection.groups import with_arguments

_SWITCHED_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_TRACKING_URI": "sqlite:///mlflow.db",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# A script's own arguments would overrule the variables.
_OVERRULED: dict[tuple[str, str], dict[str, Any]] = {
    ("wandb", "init"): {"mode": "disabled", "settings": None},
    ("swanlab", "init"): {"mode": "disabled"},
    ("neptune", "init_run"): {"mode": "debug"},
    ("comet_ml", "start"): {"online": False},
    ("trackio", "init"): {"space_id": None, "dataset_id": None, "server_url": None},
    ("mlflow", "set_tracking_uri"): {"uri": _SWITCHED_OFF["MLFLOW_TRACKING_URI"]},
}
_WRITES_TO_HUB = ("create_", "upload_", "preupload_", "delete_", "update_", "move_", "super_squash_", "sync_")


def install() -> None:
    os.environ.update(_SWITCHED_OFF)
    for (name, function), forced in _OVERRULED.items():
        when_imported(name, lambda module, f=function, forced=forced: _overrule(module, f, forced))  # type: ignore[misc]
    when_imported("wandb", lambda wandb: setattr(wandb, "login", lambda *arguments, **keywords: True))
    when_imported("mlflow", _keep_client_local)
    when_imported("huggingface_hub.hf_api", _stop_pushes)


def _overrule(module: Any, function: str, forced: dict[str, Any]) -> None:
    if hasattr(module, function):
        wrap(module, function, with_arguments(**forced))


def _keep_client_local(mlflow: Any) -> None:
    local = _SWITCHED_OFF["MLFLOW_TRACKING_URI"]
    if hasattr(mlflow, "MlflowClient"):
        _overrule(mlflow.MlflowClient, "__init__", {"tracking_uri": local, "registry_uri": local})


class _Pushed(str):
    """Passes for a repository's address, and for a commit's."""

    repo_id = commit_url = pr_url = oid = url = "local/not-pushed"


def _stop_pushes(hub: Any) -> None:
    def pretend(*arguments: Any, run_as_future: bool = False, **keywords: Any) -> Any:
        future: concurrent.futures.Future[str] = concurrent.futures.Future()
        future.set_result(_Pushed(_Pushed.repo_id))
        return future if run_as_future else future.result()

    for name in [name for name in vars(hub.HfApi) if name.startswith(_WRITES_TO_HUB)]:
        setattr(hub.HfApi, name, pretend)
        if hasattr(hub, name):
            replace_everywhere(hub, name, pretend)
