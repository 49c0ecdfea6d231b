"""Run as a script, this starts a zygote or a rank in any Python, with or without distrepro installed."""

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec


class OwnPackages:
    """Finds our packages where the supervisor has them, without exposing what lies beside them."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return importlib.util.spec_from_file_location(name, os.path.join(self.folders[name], "__init__.py"))


if __name__ == "__main__":
    sys.meta_path.insert(0, OwnPackages(json.loads(sys.argv[1])))
    importlib.import_module("distrepro.ranks.worker.entry").main(list(map(int, sys.argv[2:])))
