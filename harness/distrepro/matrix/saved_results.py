"""Results kept from earlier runs, one file each, so that runs side by side lose none."""

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import distrepro
import distrepro_fixes
from distrepro.cases.model import CaseFile
from distrepro.environments.builder import Environment
from distrepro.environments.cache import Cache, key_of
from distrepro.errors import UserError
from distrepro.installation.inputs import Inputs, stamp_of
from distrepro.matrix.jobs import Subject
from distrepro.ranks.cluster.gpus import backend_for
from distrepro.ranks.options import RankOptions
from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.results.setups import backend_of

# These neither run nor judge a case, or count in its digest. So a new folder cannot leave stale verdicts.
_NOT_THE_RUNNER = ("_pytest", "audit", "cli", "environments", "hunting", "invariants", "reports", "vetting")
# Variables of the shell and the terminal, which differ between two runs of one command.
_SHELL_STATE = re.compile(r"_|OLDPWD|SHLVL|COLUMNS|LINES|WINDOWID|STY|(SSH|TERM|TMUX|XDG_SESSION).*")
# Those that can steer what a bundled case runs.
_STEERING = re.compile(
    r"_*(PYTHON|LD_|DYLD_|OMP_|MKL_|CUDA|CUBLAS|NVIDIA|NCCL|GLOO|(PY)?TORCH|ATEN|JAX|XLA|TF_|DS_|DEEPSPEED"
    r"|ACCELERATE|FSDP|HF_|TRANSFORMERS|TRL_|PL_|LIGHTNING|LT_).*"
)


@functools.cache
def runner_digest() -> str:
    """Of the code that runs and judges cases. The version number stays the same while that is edited."""
    root = Path(distrepro.__file__).parent
    paths = [
        path for path in sorted(root.rglob("*.py")) if path.relative_to(root).parts[0] not in _NOT_THE_RUNNER
    ]
    sources = [path.read_bytes() for path in (*paths, Path(inspect.getfile(distrepro_fixes.apply)))]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


class SavedResults:
    def __init__(
        self, cache: Cache, options: RankOptions, with_fix: bool, note: Callable[[str], None]
    ) -> None:
        self._folder = cache.root / "results"
        self._options = options
        self._note = functools.cache(note)
        self._with_fix = with_fix

    def find(self, subject: Subject, environment: Environment) -> Result | None:
        try:
            (result,), fields = storage.load_document(self._path(subject, environment))
            is_current = all(stamp_of(path) == stamp for path, stamp in fields["inputs"])
        except (UserError, ValueError, KeyError, TypeError):  # missing or damaged, so it is run again
            return None
        is_on_another_backend = self._options.backend == "nccl" != backend_of(result)  # `auto` fell back
        return result if is_current and not is_on_another_backend else None

    def keep(self, subject: Subject, environment: Environment, result: Result, inputs: Inputs | None) -> None:
        """Never an inconclusive one, since its cause may pass; nor one that depends on unknown files."""
        path = self._path(subject, environment)
        try:
            path.unlink(missing_ok=True)
            if result.verdict != "inconclusive" and (inputs is None or inputs.is_whole):
                storage.save(path, [result], inputs=sorted(inputs.stamps) if inputs else [])
        except (UserError, OSError):  # the run has its results all the same
            self._note(
                f"results cannot be saved for later runs: make room in {self._folder}, or make it writable"
            )

    def _path(self, subject: Subject, environment: Environment) -> Path:
        options = self._options
        backend = backend_for(environment.interpreter.python, options.backend, options.world_size)
        as_run = asdict(replace(options, nproc=options.world_size, backend=backend))
        settings = runner_digest(), as_run, self._with_fix, _setting_of(subject)
        key = key_of(subject.id, subject.digest, environment.key, settings)
        return self._folder / f"{key}.json"


def _setting_of(subject: Subject) -> object:
    """What the ranks inherit. The user's own code may read any variable, and files by relative paths."""
    if isinstance(subject, CaseFile) and subject.is_bundled:
        return {name: value for name, value in os.environ.items() if _STEERING.fullmatch(name)}
    variables = {name: value for name, value in os.environ.items() if not _SHELL_STATE.fullmatch(name)}
    return [variables, os.getcwd(), subject.path]
