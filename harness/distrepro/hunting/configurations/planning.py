"""Chooses the hunts for a configuration."""

from distrepro.configurations.accelerate_file import DATA_PARALLEL
from distrepro.configurations.model import Configuration
from distrepro.hunting.configurations import accelerate_plan, deepspeed_plan, torch_plan
from distrepro.hunting.configurations.plans import Plan, Unused


def plan_for(configuration: Configuration) -> Plan:
    if configuration.owner == "deepspeed":
        return deepspeed_plan.plan_for(configuration)
    kind = configuration.get("distributed_type")
    if kind == "DEEPSPEED":
        return accelerate_plan.plan_for_deepspeed(configuration)
    if kind == "FSDP" or kind in DATA_PARALLEL:
        return torch_plan.plan_for(configuration)
    why = "it trains in one process" if kind == "NO" else f"no hunt runs the distributed_type {kind}"
    return Plan(uses=dict.fromkeys(configuration.settings, Unused("no hunt ran")), untried=why)
