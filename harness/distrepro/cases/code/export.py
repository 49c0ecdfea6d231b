"""Turns a case into a stand-alone script or test, for an upstream report."""

import importlib.util
import json
import math
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jinja2

from distrepro import frameworks
from distrepro.cases.code.inlining import Inliner
from distrepro.cases.code.trimming import call_in_place
from distrepro.cases.model import Case, CaseFile
from distrepro.cases.reading import MAX_CASE_BYTES
from distrepro.cases.verdicts import NOT_OFFERED
from distrepro.errors import UserError
from distrepro.files import read_bounded
from distrepro.ranks.worker import current_task
from distrepro.results import ranges
from distrepro.results.model import Result
from distrepro.text import one_line, printable

Form = Literal["script", "test"]

_WIDTH = 120
_CASE_MODULE = "distrepro_repros.exported_case"
_MAIN_MODULE = "distrepro.exported_main"
_CONTEXT_MODULE = current_task.__name__
# A script has no control to time, so its limits leave room for a slow machine.
_LEAST_SECONDS, _LEAST_HANG_SECONDS, _MOST_SECONDS = 300, 30, 86_400
_ONLY_FOR_JAX = ("JAX_PLATFORMS", "DECOUPLE_GCLOUD", "TPU_SKIP_MDS_QUERY", "NO_GCE_CHECK")
_ONLY_FOR_HUBS = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY")
_HUB_CLIENTS = {"datasets", "transformers", "trl"}
_ARGUMENTS = {
    "torch": {
        "rank": "torch.distributed.get_rank()",
        "world_size": "torch.distributed.get_world_size()",
        "rank_device": 'torch.device("cpu")',
    },
    "jax": {
        "rank": "jax.process_index()",
        "world_size": "jax.process_count()",
        "rank_device": "jax.local_devices()[0]",
    },
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def export_case(
    file: CaseFile,
    results: Sequence[Result],
    form: Form = "script",
    file_name: str | None = None,
    step: Literal["trigger", "workaround"] = "trigger",
) -> str:
    """A file that fails where the case is affected, and imports nothing of distrepro."""
    case = file.case
    if case.check_races:
        raise UserError(f"{case.id} cannot be exported: it needs the check of races, which a script lacks")
    launches = _launches(case, form)
    source = importlib.util.decode_source(read_bounded(file.path, MAX_CASE_BYTES))
    inliner = Inliner({_CONTEXT_MODULE: _render("exported_context")}, file.path.parent)
    if case.framework == "torch":  # without the half that serves JAX
        inliner.replace("distrepro.invariants.exchange", "_gather_with_jax", by=f"{_CONTEXT_MODULE}.no_group")
    try:
        entries = call_in_place(source, step, dict.fromkeys(file.arguments[step], "None"))[1]
        inliner.add_reached(_CASE_MODULE, source, entries)
        main = _main_source(file, source, inliner, form, step, results)
        ending = f"{inliner.add(_MAIN_MODULE, main, 'run_rank')}()"
        if form == "test":
            inliner.add(_MAIN_MODULE, main, f"test_{_stem(case)}")
        elif launches:
            ending += f' if "COORDINATOR" in os.environ else {inliner.add(_MAIN_MODULE, main, "launch")}()'
    except (UserError, SyntaxError) as error:
        raise UserError(f"{case.id} cannot be exported: {error}") from error
    parts = inliner.parts()
    # They are set before the frameworks are imported, which read some of them then.
    variables = [] if launches else [f"os.environ.update({line})" for line in _variables(case)]
    standard = list(dict.fromkeys([*parts.standard_imports, *(["import os"] if variables else [])]))
    if form == "script":  # a test goes into a repository, whose linter wants a line for each
        standard = _on_one_line(standard)
    head = [_docstring(file, results, form, file_name), *standard, *variables, *parts.other_imports]
    guard = 'if __name__ == "__main__":\n'
    before, is_plain, body = parts.code.rpartition(f"def {ending}:\n")
    if is_plain and "\n\n" not in body:  # it is last, so its body can take the call's place
        return "\n\n".join(["\n".join(head), f"{before}{guard}{body}\n"])
    return "\n\n".join(["\n".join(head), parts.code, f"{guard}    {ending}\n"])


def command_for(case: Case, form: Form = "script", file_name: str | None = None) -> str:
    if form == "test":
        return f"pytest {shlex.quote(file_name or f'test_{_stem(case)}.py')}"
    launcher = "python" if case.framework == "jax" else f"torchrun --nproc-per-node {world_size_of(case)}"
    return f"{launcher} {shlex.quote(file_name or f'{_stem(case)}.py')}"


def world_size_of(case: Case) -> int:
    return 2 if 2 in case.world_sizes else min(case.world_sizes)


def results_for(case: Case, results: Sequence[Result]) -> list[Result]:
    """Only what was run, on as many ranks as the script starts."""
    own = (result for result in results if (result.package, result.case) == (case.package, case.id))
    return [
        each for each in own if each.world_size == world_size_of(case) and each.version and not each.inferred
    ]


def _launches(case: Case, form: Form) -> bool:
    """Otherwise torchrun starts the ranks."""
    return form == "test" or case.framework == "jax"


def _on_one_line(imports: Sequence[str]) -> list[str]:
    modules = sorted(line.removeprefix("import ") for line in imports if line.startswith("import "))
    others = [line for line in imports if line.startswith("from ")]
    return [*others, f"import {', '.join(modules)}"] if modules else others


def _stem(case: Case) -> str:
    return case.id.replace("-", "_").replace(".", "_")


def _render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.py.j2").render(values)


def _main_source(
    file: CaseFile, source: str, inliner: Inliner, form: Form, step: str, results: Sequence[Result]
) -> str:
    case, launches = file.case, _launches(file.case, form)
    asked = file.arguments[step]
    restarts = inliner.uses(_CONTEXT_MODULE, "next_restart")
    runs = [variant for variant in file.variants() for _ in range(case.repeat)]

    def call(number: int, variant: dict[str, Any]) -> tuple[str, list[str]]:
        folder = "folder" if launches or restarts else f"Path(folders[{number}])"
        values = {**_ARGUMENTS[case.framework], "shared_tmp_path": folder, "component": "find_component()"}
        given = {name: values[name] if name in values else repr(variant[name]) for name in asked}
        return call_in_place(source, step, given)

    calls = [call(number, variant) for number, variant in enumerate(runs)]
    least = _LEAST_HANG_SECONDS if case.kind == "hang" else _LEAST_SECONDS
    seconds = max(math.ceil(min(case.timeout, _MOST_SECONDS)), least) * len(runs)
    names = [place.partition(":")[2] for place in case.component]
    # A regression test must fail when its feature goes, so only a script looks for it.
    run = results_for(case, results) if form == "script" else []
    lacks = {each.detail for each in run if each.verdict == "absent"}
    refusals = sorted(detail.removeprefix(NOT_OFFERED) for detail in lacks if detail.startswith(NOT_OFFERED))
    return _render(
        "exported",
        case=case,
        entries=list(dict.fromkeys(calls[0][1])),
        asked=asked,
        calls=[text for text, _ in calls],
        is_jax=case.framework == "jax",
        is_test=form == "test",
        stem=_stem(case),
        launches=launches,
        restarts=restarts,
        seconds=seconds if launches or case.kind == "hang" else 0,
        variables=list(_variables(case)),
        world_size=world_size_of(case),
        world_sizes=list(case.world_sizes),
        places=repr(list(case.component)),
        modules=repr(list(dict.fromkeys(re.split("[.:]", place)[0] for place in case.component))),
        may_lack_component=len(lacks) > len(refusals),
        refusals=refusals,
        not_installed=repr(f"{case.package} is not installed"),
        absent=repr(f"nothing to run: this release has no {' or '.join(dict.fromkeys(names))}"),
    )


def _variables(case: Case) -> Iterator[str]:
    """Keywords that keep the ranks on the CPU and on this machine, a line's worth at a time."""
    settings = frameworks.package(case.package).variables_for("gloo")
    keywords = []
    if case.framework == "jax":
        settings["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={case.devices}"
    else:
        unused = (*_ONLY_FOR_JAX, *(() if _HUB_CLIENTS & {case.package, *case.requires} else _ONLY_FOR_HUBS))
        settings = {name: value for name, value in settings.items() if name not in unused}
        keywords = ['GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo"']
    if case.package == "deepspeed":  # without it, DeepSpeed runs numactl, which may be missing
        settings["LOCAL_SIZE"] = str(world_size_of(case))
    line = ""
    for keyword in (*keywords, *(f"{name}={json.dumps(value)}" for name, value in settings.items())):
        if len(line) > _WIDTH:
            yield line
            line = ""
        line += f", {keyword}" if line else keyword
    yield line


def _docstring(file: CaseFile, results: Sequence[Result], form: Form, file_name: str | None) -> str:
    case = file.case
    whole = ranges.describe(run := results_for(case, results), intended=bool(case.intended))
    # From the first release with the bug, and without saying the last one twice.
    history = re.sub(r"^(?!affected).*?, (?=affected )|(?<=open) as of [^;]*", "", whole)
    needs = f" Needs {', '.join(case.installs)}." if case.installs else ""
    usage = f"Run `{command_for(case, form, file_name)}`.{needs}"
    lines = [f"{case.package}: {case.title}", case.link, f"{usage} {history.capitalize()}." if run else usage]
    wrapped = (
        textwrap.fill(one_line(line, 2000), _WIDTH, break_long_words=False, break_on_hyphens=False)
        for line in lines
    )
    text = printable("\n".join(filter(None, wrapped)))
    return '"""' + text.replace("\\", "\\\\").replace('"""', r"\"\"\"") + '"""'
