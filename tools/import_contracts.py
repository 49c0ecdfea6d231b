"""A contract for import-linter. Its own cannot tell an import at a module's start from one in a function."""

import ast
import importlib.util
import sys
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class StandardLibraryAtStart(Contract):
    """Importing these modules, or any inside them, needs only the standard library and our own packages."""

    modules = fields.ListField(subfield=fields.StringField())

    def check(self, graph: ImportGraph, verbose: bool, **options: object) -> ContractCheck:
        listed = self.contract_options["modules"]
        reached = [name for module in listed for name in (module, *graph.find_descendants(module))]
        faults = []
        for module in reached:  # it grows as we go
            for name in filter(None, [module.rpartition(".")[0], *_imported_at_start(graph, module)]):
                if name.partition(".")[0] in self.session_options["root_packages"]:
                    reached += [name] * (name not in reached)
                elif name not in sys.stdlib_module_names:
                    faults.append(f"{module} imports {name} at its start")
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error("\n".join(check.metadata["faults"]))


def _imported_at_start(graph: ImportGraph, module: str) -> list[str]:
    spec = importlib.util.find_spec(module)
    tree = ast.parse(Path(str(spec and spec.origin)).read_bytes())
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    later = {part.lineno for node in functions for part in ast.walk(node) if isinstance(part, ast.stmt)}
    return [
        name
        for name in graph.find_modules_directly_imported_by(module)
        for found in graph.get_import_details(importer=module, imported=name)
        if found["line_number"] not in later
    ]
