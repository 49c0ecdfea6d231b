"""Has accelerate, `Trainer`, DeepSpeed and Lightning take the CPU ranks for their GPUs."""

import importlib
import os
import sys
from typing import Any

import torch

from distrepro.frameworks import deepspeed
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.on_ranks.state import RankState
from distrepro.vetting.redirection.groups import with_arguments

_SET_BY_LAUNCH = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")
_CONNECTORS = {
    **dict.fromkeys(("lightning.fabric.connector", "lightning_fabric.connector"), "_Connector"),
    **{
        f"{package}.trainer.connectors.accelerator_connector": "_AcceleratorConnector"
        for package in ("lightning.pytorch", "pytorch_lightning")
    },
}


def install(state: RankState, accelerate_file: str | None) -> None:
    os.environ["LOCAL_SIZE"] = str(state.plan.ranks)
    deepspeed.before_script(when_imported)
    when_imported("deepspeed", _deepspeed)
    when_imported("accelerate.state", _accelerate)
    when_imported("transformers.training_args", _training_arguments)
    for name, connector in _CONNECTORS.items():
        when_imported(name, lambda module, own=connector: _lightning(state, getattr(module, own)))  # type: ignore[misc]
    for name in ("lightning.fabric.fabric", "lightning_fabric.fabric"):
        when_imported(name, lambda module: wrap(module.Fabric, "_validate_launched", _launch_fabric))
    if accelerate_file:
        _as_accelerate_launches(accelerate_file, state.plan.ranks)


def _accelerate(module: Any) -> None:
    """It takes its paths for several GPUs, since those for several CPUs have no FSDP and no DeepSpeed."""

    def backend(choose: Any, state: Any, cpu: bool = False, *arguments: Any, **keywords: Any) -> Any:
        if cpu or "LOCAL_RANK" not in os.environ:
            return choose(state, cpu, *arguments, **keywords)
        return "gloo", module.DistributedType.MULTI_GPU

    def initialise(start: Any, /, *arguments: Any, backend: Any = None, **keywords: Any) -> None:
        start(*arguments, **keywords)

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    wrap(module.PartialState, "_prepare_backend", backend)
    wrap(module.PartialState, "__init__", initialise)


def _as_accelerate_launches(path: str, ranks: int) -> None:
    """accelerate's own code turns the file into the variables that the script will read."""
    launch = importlib.import_module("accelerate.commands.launch")
    words = ["--config_file", path, "--num_processes", str(ranks), "--num_machines", "1", "script"]
    options = launch.launch_command_parser().parse_args(words)
    options.num_processes = max(ranks, 2)  # it refuses several GPUs for one rank
    options, file, sets_precision = launch._validate_launch_command(options)
    options.main_process_ip, options.main_process_port, options.gpu_ids = "127.0.0.1", 0, "all"
    options.enable_cpu_affinity = False
    if options.use_deepspeed:
        fields = [*file.deepspeed_config, *(["mixed_precision"] if sets_precision else [])]
        options.deepspeed_fields_from_accelerate_config = ",".join(fields)
        variables = launch.prepare_deepspeed_cmd_env(options)[1]
    else:
        variables = launch.prepare_multi_gpu_env(options)
    os.environ.update({name: variables[name] for name in variables if name.startswith(_SET_BY_LAUNCH)})


def _training_arguments(module: Any) -> None:
    def finish(check: Any, options: Any) -> None:
        options.tf32, options.dataloader_pin_memory = None, False
        if any(word in str(options.optim).lower() for word in ("bit", "paged", "apex")):
            options.optim = "adamw_torch"
        check(options)

    module.is_torch_bf16_gpu_available = lambda: True
    wrap(module.TrainingArguments, "__post_init__", finish)


def _deepspeed(module: Any) -> None:
    """Its own Adams are compiled on first use, which takes minutes or needs a GPU."""
    own = importlib.import_module("deepspeed.ops.adam")
    for adam in (own.DeepSpeedCPUAdam, own.FusedAdam):
        adam.__bases__ = (torch.optim.Adam,)
        for name in {"step", "zero_grad", "__del__", "__setstate__"} & vars(adam).keys():
            delattr(adam, name)
        adam.__init__ = _start_adam
    # Without a rank's variables it would look for MPI's, and take the host's outward address.
    wrap(sys.modules["deepspeed.comm.comm"], "mpi_discovery", lambda *arguments, **keywords: None)


def _start_adam(optimizer: Any, params: Any = None, lr: float = 1e-3, **options: Any) -> None:
    kept = {name: options[name] for name in ("betas", "eps", "weight_decay") if name in options}
    torch.optim.Adam.__init__(optimizer, params or options["model_params"], lr, **kept)
    is_decoupled = options.get("adamw_mode", options.get("adam_w_mode", True))
    for group in (optimizer.defaults, *optimizer.param_groups):
        group["decoupled_weight_decay"] = is_decoupled


def _lightning(state: RankState, connector: type) -> None:
    on_ranks = with_arguments(accelerator="cpu", devices=state.plan.ranks, num_nodes=1)

    def initialise(start: Any, /, *arguments: Any, **keywords: Any) -> None:
        if isinstance(strategy := keywords.get("strategy"), str):
            keywords["strategy"] = (
                strategy.replace("_spawn", "").replace("_fork", "").replace("_notebook", "")
            )
        on_ranks(start, *arguments, **keywords)

    wrap(connector, "__init__", initialise)


def _launch_fabric(validate: Any, fabric: Any) -> None:
    """A script for `fabric run` leaves the launch to that command."""
    if not fabric._launched:
        fabric.launch()
