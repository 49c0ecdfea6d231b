"""How JAX starts on a rank: several CPU devices, and gloo between the processes."""

import functools
import importlib
import inspect
import os
import re
from typing import Any

from distrepro.world_config import RankConfig

LIBRARIES = ("flax", "jaxlib", "optax", "orbax-checkpoint")  # they use JAX's group, and need no module here


def join(config: RankConfig) -> None:
    # The flag works in every release, and the setting, where there is one, wins over it.
    flags = re.sub(r"--xla_force_host_platform_device_count=\d+", "", os.environ.get("XLA_FLAGS", ""))
    os.environ["XLA_FLAGS"] = f"{flags} --xla_force_host_platform_device_count={config.devices}".strip()
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    if "jax_num_cpu_devices" in jax.config.values:
        jax.config.update("jax_num_cpu_devices", config.devices)
    _bind_gloo_to(config.host if config.host == "127.0.0.1" else None)
    address = f"{config.host}:{config.port}"
    arguments = {
        "coordinator_address": address,
        "coordinator_bind_address": address,  # by default it listens on every interface
        "num_processes": config.world_size,
        "process_id": config.rank,
        "local_device_ids": list(range(config.devices)),
        "cluster_detection_method": "deactivate",  # detection asks cloud metadata servers
    }
    accepted = inspect.signature(jax.distributed.initialize).parameters
    jax.distributed.initialize(**{name: value for name, value in arguments.items() if name in accepted})
    jax.devices()


def _bind_gloo_to(host: str | None) -> None:
    """JAX's gloo listens on the host name's address, and has no public setting for that."""
    library = importlib.import_module("jax._src.lib")
    for owner in (getattr(library, "_jax", None), getattr(library.xla_client, "_xla", None)):
        if host and owner and hasattr(owner, "make_gloo_tcp_collectives"):
            owner.make_gloo_tcp_collectives = functools.partial(
                owner.make_gloo_tcp_collectives, hostname=host
            )


def device(config: RankConfig) -> Any:
    import jax

    return jax.local_devices()[0]
