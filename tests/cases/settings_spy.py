"""Runs on the ranks: notes each configuration that a trigger gives DeepSpeed, and can change it."""

import copy
import functools
import json
from unittest import mock

from deepspeed.runtime.config import DeepSpeedConfig


def watching(trigger, log, forced, stops_at_first):
    read = DeepSpeedConfig.__init__

    def note(parsed, config, *args, **kwargs):
        config = copy.deepcopy(config)
        for key, value in forced.items():
            force(config, key, value)
        given = json.dumps(config)
        try:
            read(parsed, config, *args, **kwargs)
        finally:
            with open(log, "a") as file:
                file.write(json.dumps({"given": given, "zero": zero_settings_of(parsed)}) + "\n")
        if stops_at_first:
            raise RuntimeError("the configuration is noted")

    @functools.wraps(trigger)
    def watched(**arguments):
        with mock.patch.object(DeepSpeedConfig, "__init__", note):
            trigger(**arguments)

    return watched


def force(config, key, value):
    *sections, name = key.split(".")
    for section in sections:
        config = config.setdefault(section, {})
    for spelling in (name, f"stage3_{name}"):
        config.pop(spelling, None)
    if value is not None:
        config[name] = value


def zero_settings_of(parsed):
    """As DeepSpeed itself has read them, with its defaults."""
    if not (zero := getattr(parsed, "zero_config", None)):
        return {}
    plain = {name: value for name, value in vars(zero).items() if isinstance(value, int)}
    return {**plain, "offload_optimizer.device": getattr(zero.offload_optimizer, "device", "none")}
