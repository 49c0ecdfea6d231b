"""Holds a case's `settings` against configurations. Only a value that is certain rules a bug out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from distrepro.audit.configurations.deepspeed_file import ZERO
from distrepro.audit.configurations.model import AUTO, Configuration
from distrepro.cases.model import Case
from distrepro.cases.settings import KEYS, Value, shown


@dataclass(frozen=True)
class Bearing:
    """What the configurations say of one bug."""

    can_trigger: bool
    reason: str = ""  # empty where none of them configures the bug's package


def bearing_on(case: Case | None, configurations: Sequence[Configuration]) -> Bearing:
    """With several files, a bug is ruled out only if each of them rules it out."""
    each = [_bearing(case, configuration) for configuration in configurations]
    possible = [bearing for bearing in each if bearing.can_trigger]
    if len(each) > 1:
        named = [
            f"{configuration.path}: {bearing.reason}"
            for configuration, bearing in zip(configurations, each, strict=True)
            if bearing.reason and bearing.can_trigger == bool(possible)
        ]
        return Bearing(bool(possible), "; ".join(named))
    return each[0]


def certain_values(configuration: Configuration) -> dict[str, Value]:
    """The keys whose value DeepSpeed will see, whatever the script fills in."""
    return dict(_certain(configuration)) if _sets_up_deepspeed(configuration) else {}


def _bearing(case: Case | None, configuration: Configuration) -> Bearing:
    uses_deepspeed = _sets_up_deepspeed(configuration)
    if not (case and case.settings and uses_deepspeed):
        packages = [configuration.owner, *["deepspeed"] * uses_deepspeed]
        is_configured = case is not None and case.package in packages
        return Bearing(True, "no setting of the file rules it out" * is_configured)
    values = certain_values(configuration)
    for key, needed in case.settings.items():
        if key in values and values[key] not in needed:
            wanted = " or ".join(map(shown, needed))
            return Bearing(False, f"{key} is {shown(values[key])}, and the bug needs {wanted}")
    facts = (
        f"{key} is {shown(values[key])}" if key in values else f"the file does not settle {key}"
        for key in case.settings
    )
    return Bearing(True, "; ".join(facts))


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
    for name, key in KEYS.items():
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
                yield name, next(value for value in key.values if value == given[0].value)
        elif key.has_default and is_whole:
            yield name, key.default
        elif name == "bf16.enabled" and configuration.get("fp16.enabled") is True:
            yield name, False  # DeepSpeed refuses the two together
