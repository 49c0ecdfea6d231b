"""Holds a case's `settings` against configurations. Only a value that is certain rules a bug out."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from distrepro.cases.model import Case
from distrepro.configurations.deepspeed_file import DECIDABLE, ZERO, values_of
from distrepro.configurations.model import AUTO, Configuration, Value

_OTHER_HALF = {"bf16.enabled": "fp16.enabled", "fp16.enabled": "bf16.enabled"}


@dataclass(frozen=True)
class Relevance:
    """What the configurations say of one bug."""

    can_trigger: bool
    reason: str = ""  # empty where none of them configures the bug's package


def relevance_of(case: Case | None, configurations: Sequence[Configuration]) -> Relevance:
    """With several files, a bug is ruled out only if each of them rules it out."""
    each = [_relevance(case, configuration) for configuration in configurations]
    possible = [relevance for relevance in each if relevance.can_trigger]
    if len(each) > 1:
        named = [
            f"{configuration.path}: {relevance.reason}"
            for configuration, relevance in zip(configurations, each, strict=True)
            if relevance.reason and relevance.can_trigger == bool(possible)
        ]
        return Relevance(bool(possible), "; ".join(named))
    return each[0]


def certain_values(configuration: Configuration) -> dict[str, Value]:
    """The keys whose value DeepSpeed will see, whatever the script fills in."""
    return dict(_certain(configuration)) if _sets_up_deepspeed(configuration) else {}


def ruled_out_by(case: Case, values: Mapping[str, Value]) -> str:
    """Why the bug cannot occur with these certain values. Empty if it can."""
    for key, needed in case.settings.items():
        if key in values and not set(_as_run(key, values)) & set(needed):
            return f"{key} is {shown(values[key])}, and the bug needs {' or '.join(map(shown, needed))}"
    return ""


def _relevance(case: Case | None, configuration: Configuration) -> Relevance:
    uses_deepspeed = _sets_up_deepspeed(configuration)
    if not (case and case.settings and uses_deepspeed):
        packages = (configuration.owner, "deepspeed") if uses_deepspeed else (configuration.owner,)
        return Relevance(
            True, "no setting of the file rules it out" if case and case.package in packages else ""
        )
    values = certain_values(configuration)
    if reason := ruled_out_by(case, values):
        return Relevance(False, reason)
    facts = (
        f"{key} is {shown(values[key])}" if key in values else f"the file does not settle {key}"
        for key in case.settings
    )
    return Relevance(True, "; ".join(facts))


def _as_run(key: str, values: Mapping[str, Value]) -> list[Value]:
    """With gradients summed in fp32, ZeRO-1 gives bf16 the optimizer that it has without ZeRO."""
    sums_in_fp32 = values.get("data_types.grad_accum_dtype") == "fp32" and values.get("bf16.enabled", True)
    return [1, 0] if key == ZERO + "stage" and values[key] == 1 and sums_in_fp32 else [values[key]]


def _sets_up_deepspeed(configuration: Configuration) -> bool:
    return configuration.owner == "deepspeed" or configuration.get("distributed_type") == "DEEPSPEED"


def _certain(configuration: Configuration) -> Iterator[tuple[str, Value]]:
    # accelerate's own mixed_precision is not among these: a script's or a trainer's argument overrides it.
    settings = [
        each
        for each in configuration.settings
        if (configuration.owner == "deepspeed" or each.is_for_deepspeed) and not each.ignored
    ]
    if any(each.name.startswith("autotuning.") for each in settings):
        return  # the tuner tries settings of its own
    # Without a DeepSpeed file, whatever accelerate's file leaves out is the script's to give.
    is_whole = configuration.owner == "deepspeed" or configuration.nested is not None
    for name, default in DECIDABLE.items():
        given = [each for each in settings if each.key == name or name.startswith(f"{each.name}.")]
        if given:
            # Outside ZeRO's section, older releases take the text "false" for true.
            is_doubtful = any(
                each.key != name
                or each.value in (None, AUTO)
                or (each.is_text and each.value is False and not name.startswith(ZERO))
                for each in given
            )
            if not is_doubtful:
                yield name, next(value for value in values_of(name) if value == given[0].value)
        elif default != AUTO and is_whole:
            yield name, default
        elif name in _OTHER_HALF and configuration.get(_OTHER_HALF[name]) is True:
            yield name, False  # DeepSpeed refuses the two together


def shown(value: Value) -> str:
    """As a configuration file has it."""
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
