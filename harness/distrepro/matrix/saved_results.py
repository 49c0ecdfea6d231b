"""Results kept from earlier runs, one file each, so that runs side by side lose none."""

import os
from importlib import metadata
from pathlib import Path

from distrepro.cases.runner import RunOptions
from distrepro.environments.builder import Environment
from distrepro.environments.cache import Cache, key_of
from distrepro.errors import UserError
from distrepro.matrix.jobs import Subject
from distrepro.ranks.cluster.gpus import backend_for
from distrepro.results import storage
from distrepro.results.model import Result


class SavedResults:
    def __init__(self, cache: Cache, options: RunOptions, with_fix: bool) -> None:
        self._folder = cache.root / "results"
        self._options = options
        self._settings = [
            metadata.version("distrepro"),
            options.world_size,
            options.timeout,
            options.repeat,
            with_fix,
            os.environ.get("PYTHONPATH"),  # the ranks inherit it
        ]

    def find(self, subject: Subject, environment: Environment) -> Result | None:
        """Never an inconclusive one: its cause may have passed."""
        try:
            (result,) = storage.load(self._path(subject, environment))
        except (UserError, ValueError):  # missing or damaged, so it is run again
            return None
        return None if result.verdict == "inconclusive" else result

    def keep(self, subject: Subject, environment: Environment, result: Result) -> None:
        storage.save(self._path(subject, environment), [result])

    def _path(self, subject: Subject, environment: Environment) -> Path:
        options = self._options
        backend = backend_for(environment.interpreter.python, options.backend, options.world_size)
        key = key_of(subject.id, subject.digest, environment.key, backend, self._settings)
        return self._folder / f"{key}.json"
