"""Results kept from earlier runs, one file each, so that runs side by side lose none."""

import functools
import hashlib
import inspect
import os
from pathlib import Path

import distrepro
import distrepro_fixes
from distrepro.cases.runner import RunOptions
from distrepro.environments.builder import Environment
from distrepro.environments.cache import Cache, key_of
from distrepro.errors import UserError
from distrepro.matrix.jobs import Subject
from distrepro.ranks.cluster.gpus import backend_for
from distrepro.results import storage
from distrepro.results.model import Result
from distrepro.results.setups import backend_of

_RUNNER = ("*.py", "frameworks/*.py", "ranks/**/*.py", "results/*.py", "cases/**/*.py", "matrix/*.py")


@functools.cache
def runner_digest() -> str:
    """Of the code that runs and judges cases. The version number stays the same while that is edited."""
    root = Path(distrepro.__file__).parent
    paths = [path for pattern in _RUNNER for path in sorted(root.glob(pattern))]
    sources = [path.read_bytes() for path in (*paths, Path(inspect.getfile(distrepro_fixes.apply)))]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


class SavedResults:
    def __init__(self, cache: Cache, options: RunOptions, with_fix: bool) -> None:
        self._folder = cache.root / "results"
        self._options = options
        self._settings = [
            runner_digest(),
            options.world_size,
            options.timeout,
            options.repeat,
            with_fix,
            os.environ.get("PYTHONPATH"),  # the ranks inherit it
        ]

    def find(self, subject: Subject, environment: Environment) -> Result | None:
        try:
            (result,) = storage.load(self._path(subject, environment))
        except (UserError, ValueError):  # missing or damaged, so it is run again
            return None
        is_on_another_backend = self._options.backend == "nccl" != backend_of(result)  # `auto` fell back
        return None if is_on_another_backend else result

    def keep(self, subject: Subject, environment: Environment, result: Result) -> None:
        """Never an inconclusive one: its cause may pass."""
        if result.verdict == "inconclusive":
            self._path(subject, environment).unlink(missing_ok=True)
        else:
            storage.save(self._path(subject, environment), [result])

    def _path(self, subject: Subject, environment: Environment) -> Path:
        options = self._options
        backend = backend_for(environment.interpreter.python, options.backend, options.world_size)
        key = key_of(subject.id, subject.digest, environment.key, backend, self._settings)
        return self._folder / f"{key}.json"
