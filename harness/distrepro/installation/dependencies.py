"""The other packages that bear on a verdict: those that a result names, and those that a case lacks."""

from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from distrepro.frameworks import jax
from distrepro.frameworks.records import PACKAGES
from distrepro.installation.inspection import Built, Facts
from distrepro.versions import parse_version

# With the packages that have records, these decide verdicts often enough that a result names their versions.
_FRAMEWORKS = (
    *("diffusers", "lightning", "megatron-core", "numpy", "peft", "pytorch-lightning", "ray"),
    *("torchao", "torchdata", "torchvision", "transformers", "trl", *jax.LIBRARIES),
)


def worth_naming(package: str, required: Sequence[str], built: Built | None) -> list[str]:
    """The distributions whose versions a result gives, where they are installed."""
    usual = sorted({*(each.name for each in PACKAGES), *_FRAMEWORKS} - {package})
    names = [Requirement(text).name for text in required]
    return [*dict.fromkeys(map(canonicalize_name, (*names, *usual, *(built.added if built else ()))))]


def unmet(requirements: Sequence[str], facts: Facts) -> list[str]:
    python = {"python_full_version": facts.python, "python_version": facts.python.rpartition(".")[0]}
    unmet = []
    for requirement in map(Requirement, requirements):
        version = facts.versions.get(canonicalize_name(requirement.name))
        applies = not requirement.marker or requirement.marker.evaluate(python)
        parsed, specifier = parse_version(version), requirement.specifier
        suits = specifier.contains(parsed, prereleases=True) if parsed else version and not specifier
        if applies and not suits:
            unmet.append(f"{requirement.name}{requirement.specifier}")
    return unmet
