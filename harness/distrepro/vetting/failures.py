"""Says why a script did not run through, and whether that may be our doing."""

import re

from distrepro.text import count
from distrepro.vetting import notes
from distrepro.vetting.findings import Failure
from distrepro.vetting.recording import Recording
from distrepro.vetting.runner import Settings

# What a failure says, and what of ours may have caused it.
_CAUSES = {
    r"offline|Network is unreachable|name resolution|couldn't connect|ConnectError|ConnectionError": (
        "The script has no network. Download what it needs first, or pass --network."
    ),
    r"Read-only file system|Value too large for defined|Invalid cross-device link|Device or resource busy": (
        "The sandbox may be the cause: it could not give the script a copy of that file or folder to change."
    ),
    r"SLURM_|OMPI_|scontrol": "The script may need its cluster, of which we give it only a part.",
    r"(\b|_)(cuda|nccl|gpus?|gloo|cpu|triton|flash.attn|apex|device)(\b|_)": (
        "Our redirection from GPUs to the CPU may be the cause. Try turning off what needs a GPU."
    ),
}


def explain(run: Recording, settings: Settings) -> Failure | None:
    if run.ending == "out of memory":
        assert settings.memory
        return Failure(
            f"The ranks were ended as they passed the limit of {settings.memory / 2**30:.3g} GB of memory.",
            "Give the script a smaller model or smaller batches, or raise the limit with --memory.",
        )
    if run.ending == "crashed":
        return Failure(run.failure, _advice(run))
    joined = sum(bool(run.of(notes.Joined, rank)) for rank in run.ranks)
    if run.ending in ("slow", "silent") and 0 < joined < len(run.ranks):
        return Failure(
            f"Only {joined} of {len(run.ranks)} ranks came to `init_process_group`.\n\n{run.failure}",
            "If the script waits for other machines, give it the arguments for several ranks on one.",
        )
    if run.ending == "silent" or (run.ending == "slow" and not run.step_count):
        return Failure(
            run.failure, "Give the script a smaller model or less data, or allow more time with --timeout."
        )
    if run.ending != "stuck" and not run.has_group:
        sizes = sorted({each.world_size for rank in run.ranks for each in run.of(notes.Joined, rank)})
        made = f"a group of {count(sizes[0], 'rank')}" if sizes else "no process group"
        return Failure(
            f"The script made {made}, though it was started on {run.plan.ranks} ranks.",
            "Give it the arguments that it needs for distributed training.",
        )
    if run.ending != "stuck" and not run.step_count:
        return Failure(
            "The script ended without a step of an optimizer.",
            "Give it the arguments that make it train, and no checkpoint of a finished run.",
        )
    return None


def _advice(run: Recording) -> str:
    if notes.OBSERVER_FAILED in run.failure:
        return "The fault is ours, and not the script's: we could not read one of its values."
    last_words = run.failure.strip().partition("\n")[0] + "\n".join(run.failure.strip().splitlines()[-3:])
    last_words = re.sub(r"'[^'\s]*/[^']*'", "", last_words)  # a folder's name is no sign
    for pattern, advice in _CAUSES.items():
        if re.search(pattern, last_words, re.IGNORECASE):
            return advice
    innermost = re.findall(r'File "(.*?)"', run.failure)[-1:]
    if any(re.search("/(torch/distributed|deepspeed|distrepro)/", file) for file in innermost):
        return (
            "It was raised in code that differs between GPUs and the CPU, so our redirection may be the "
            "cause."
        )
    if run.was_cut:
        return (
            "We cut its epochs short, which may be the cause. With a small dataset, we can leave them whole."
        )
    if run.of(notes.Changed):
        return "Our change to the model may be the cause."
    return (
        "Nothing in the error points to our redirection to the CPU, so the script would probably fail on "
        "GPUs too."
    )
