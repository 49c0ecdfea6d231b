"""Reads and checks a case file without running it, so that no framework is needed."""

import ast
import functools
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidName, canonicalize_name

import distrepro_fixes
import distrepro_repros
from distrepro import frameworks
from distrepro.cases.code.digest import digest_of
from distrepro.cases.features import FEATURES
from distrepro.cases.model import STEP_ARGUMENTS, Case, CaseFile
from distrepro.configurations.deepspeed_file import DECIDABLE, values_of
from distrepro.errors import UserError, suggestion
from distrepro.files import read_bounded
from distrepro.ranks.limits import MAX_DEVICES, MAX_RANKS, MAX_REPEAT
from distrepro.text import one_line

BUNDLED = Path(distrepro_repros.__file__).resolve().parent
MAX_CASE_BYTES = 2**20
ID_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.]*(-[a-z0-9_.]+)+")
PLACEHOLDER = "TODO"

_PLACE = re.compile(r"[\w.]+:[\w.]+")
_ids_with_fixes = functools.cache(distrepro_fixes.available)  # it lists a folder


class MalformedCase(UserError):
    def __init__(self, path: Path, problems: list[str]) -> None:
        super().__init__(f"{path} is not a valid case: {'; '.join(problems)}")
        self.path = path


def read_case(path: Path) -> CaseFile:
    source = read_bounded(path, MAX_CASE_BYTES)
    try:
        tree = ast.parse(source, str(path))
        values = declared_values(tree, "Case")
    except (SyntaxError, ValueError, RecursionError) as error:
        raise MalformedCase(path, [str(error)]) from error
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    description = ast.get_docstring(tree) or ""
    problems = _value_problems(values) + _step_problems(functions, values)
    if not description or description.startswith(PLACEHOLDER):
        problems.append("it has no description: write one as the file's docstring")
    if problems:
        raise MalformedCase(path, problems)
    case = Case(**{**values, "package": canonicalize_name(values["package"])})
    bundled = "fix" not in functions and case.id in _ids_with_fixes()
    fix_module = f"distrepro_fixes.{case.id.replace('-', '_')}" if bundled else None
    own, *twins = _by_package(case)
    return CaseFile(
        case=own,
        path=path,
        description=description,
        imports=tuple(_imports(tree)),
        fix="own" if "fix" in functions else "bundled" if bundled else None,
        find_digest=functools.partial(digest_of, case, source, path.absolute().parent, fix_module),
        arguments={name: _parameters(function) for name, function in functions.items()},
        has_replacement=fix_module is not None and _defines_replacement(fix_module),
        runs_workaround=bool(case.workaround) and "workaround" in functions,
        is_bundled=path.resolve().is_relative_to(BUNDLED),
        twins=tuple(twins),
    )


def _by_package(case: Case) -> list[Case]:
    """A case serves another name of its package where `component` has places under that name.

    Each keeps only its own places, since both may be installed, and one's code says nothing of the other's.
    """
    twins, rest = [], list(case.component)
    for name in frameworks.package(case.package).other_names:
        modules = frameworks.package(name).modules
        if places := [place for place in rest if re.split("[.:]", place)[0] in modules]:
            twins.append(replace(case, package=name, component=places))
            rest = [place for place in rest if place not in places]
    return [replace(case, component=rest), *twins] if twins and rest else [case]


def declared_values(tree: ast.Module, kind: str, only: Sequence[str] = ()) -> dict[str, Any]:
    """The keywords of a statement such as `CASE = Case(...)`: all of them, or `only` some."""
    name, call = kind.upper(), None
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(target), *_], value) | ast.AnnAssign(ast.Name(target), _, value):
                call = call or (value if target == name else None)
    if not isinstance(call, ast.Call) or call.args:
        raise ValueError(f"it needs `{name} = {kind}(...)` at the top level, with keywords only")
    values = {}
    for keyword in call.keywords:
        try:
            if not only or keyword.arg in only:
                values[keyword.arg or "**"] = ast.literal_eval(keyword.value)
        except (ValueError, TypeError):
            raise ValueError(f"{keyword.arg or '**'} must be a literal: {name} is read, not run") from None
    return values


def _value_problems(values: dict[str, Any]) -> list[str]:
    problems = [
        f"it has no {f.name}"
        for f in fields(Case)
        if f.default is MISSING and f.default_factory is MISSING and f.name not in values
    ]
    for name, value in values.items():
        if name not in Case.__dataclass_fields__:
            problems.append(f"{name} is no field of Case.{suggestion(name, Case.__dataclass_fields__)}")
        elif isinstance(value, str) and value.startswith(PLACEHOLDER):
            problems.append(f"{name} is still to be written")
        elif problem := _value_problem(name, value):
            problems.append(f"{name} {problem}")
    if values.get("check_races") and values.get("framework") == "jax":
        problems.append('check_races watches torch, so it cannot go with framework="jax"')
    return problems


def _value_problem(name: str, value: Any) -> str | None:
    match name:
        case "id" if not (isinstance(value, str) and ID_PATTERN.fullmatch(value)):
            return "must be lower case and look like accelerate-4359"
        case "package":
            try:
                canonicalize_name(value, validate=True)
            except (InvalidName, TypeError, AttributeError):
                return "must be the name of a package"
        case "title" | "when" | "harm" if not (isinstance(value, str) and value.strip()):
            return "must be a sentence"
        case "workaround" | "found_by" | "no_patch" if not isinstance(value, str):
            return "must be text"
        case "settings":
            return _settings_problem(value)
        case "features":
            return _features_problem(value)
        case "signs" if not _is_list(value, lambda v: isinstance(v, str) and re.fullmatch(r"\w+", v, re.A)):
            return 'must be a list of single words, such as ["static_graph"]'
        case "at_fault" if value != "" and not _PLACE.fullmatch(str(value)):
            return 'must be "module:name"'
        case "link" | "intended" if value != "" and not (
            isinstance(value, str) and re.fullmatch(r"https?://\S+", value)
        ):
            return "must be an http or https address"
        case "kind" if value not in ("silent", "crash", "hang"):
            return "must be silent, crash or hang"
        case "framework" if value not in ("torch", "jax"):
            return "must be torch or jax"
        case "symptom":
            return _symptom_problem(value)
        case "requires" | "only_with":
            return _requirements_problem(value)
        case "component" if not _is_list(value, lambda v: _PLACE.fullmatch(str(v))):
            return 'must be a list of "module:name"'
        case "variants" if not _are_variants(value):
            return "must map each new parameter name to a list of strings, numbers or booleans"
        case "world_sizes" if not (value and _is_list(value, lambda v: _is_count(v, MAX_RANKS))):
            return f"must be a list of sizes from 1 to {MAX_RANKS}"
        case "devices" if not _is_count(value, MAX_DEVICES):
            return f"must be from 1 to {MAX_DEVICES}"
        case "repeat" if not _is_count(value, MAX_REPEAT):
            return f"must be from 1 to {MAX_REPEAT}"
        case "check_races" if not isinstance(value, bool):
            return "must be True or False"
        case "timeout" if not (type(value) in (int, float) and value > 0):
            return "must be a positive number of seconds"
    return None


def _is_count(value: Any, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_list(value: Any, accepts: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(accepts, value))


def _are_variants(value: Any) -> bool:
    return isinstance(value, dict) and all(
        str(name).isidentifier()
        and name not in STEP_ARGUMENTS
        and options
        and _is_list(options, lambda option: isinstance(option, str | int | float | None))
        for name, options in value.items()
    )


def _features_problem(features: Any) -> str | None:
    if not _is_list(features, lambda value: isinstance(value, str)):
        return 'must be a list such as ["fsdp2", "resume"]'
    if (unknown := next((name for name in features if name not in FEATURES), None)) is not None:
        return f"has {one_line(repr(unknown), 100)}, which is none of {', '.join(FEATURES)}"
    return None


def _settings_problem(settings: Any) -> str | None:
    if not isinstance(settings, dict):
        return 'must map keys to lists of values, as in {"zero_optimization.stage": [1, 2]}'
    for name, values in settings.items():
        if name not in DECIDABLE:
            hint = suggestion(str(name), DECIDABLE)
            return f"has {one_line(repr(name), 100)}, which is no key that audit can decide.{hint}"
        allowed = list(map(repr, values_of(name)))  # as text, since True == 1
        if not (isinstance(values, list | tuple) and values and all(repr(v) in allowed for v in values)):
            return f"must give {name} a list of some of {', '.join(allowed)}"
    return None


def _symptom_problem(symptom: Any) -> str | None:
    try:
        pattern = re.compile(symptom)
        too_wide = pattern.search("") or pattern.search("rank 0 failed: Exception: anything else")
    except (re.error, TypeError) as error:
        return f"is not a regular expression ({error})"
    return "matches any failure: name what only this bug says" if too_wide else None


def _requirements_problem(requirements: Any) -> str | None:
    if not _is_list(requirements, lambda value: isinstance(value, str)):
        return 'must be a list such as ["torchdata>=0.11"]'
    for requirement in requirements:
        try:
            Requirement(requirement)
        except InvalidRequirement:
            return f"has a bad requirement: {requirement!r}"
    return None


def _step_problems(functions: dict[str, ast.FunctionDef], values: dict[str, Any]) -> list[str]:
    variants = values.get("variants")
    offered = {*STEP_ARGUMENTS, *(variants if isinstance(variants, dict) else ())}
    if not values.get("component"):
        offered.remove("component")
    problems = ["fix takes no arguments"] if "fix" in functions and _parameters(functions["fix"]) else []
    has_workaround = values.get("workaround") and "workaround" in functions
    for name in ("control", "trigger", *(["workaround"] if has_workaround else [])):
        if name not in functions:
            problems.append(f"it has no {name}: define a function `{name}`")
            continue
        if all(map(_does_nothing, functions[name].body)):
            problems.append(f"{name} is empty")
        problems += [
            f"{name} asks for {parameter}, which is none of {', '.join(sorted(map(str, offered)))}"
            for parameter in _parameters(functions[name])
            if parameter not in offered
        ]
    return problems


def _parameters(function: ast.FunctionDef) -> list[str]:
    return [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]


def _defines_replacement(fix_module: str) -> bool:
    spec = importlib.util.find_spec(fix_module)
    return bool(spec and spec.origin and re.search(rb"(?m)^REPLACEMENT\b", Path(spec.origin).read_bytes()))


def _does_nothing(node: ast.stmt) -> bool:
    if isinstance(node, ast.Raise):
        return ast.unparse(node).startswith("raise NotImplementedError")
    if isinstance(node, ast.Expr | ast.Return):
        return isinstance(node.value, ast.Constant | None)
    return isinstance(node, ast.Pass)


def _imports(tree: ast.Module) -> list[str]:
    modules = []
    for node in tree.body:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return modules
