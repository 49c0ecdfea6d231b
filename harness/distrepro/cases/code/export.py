"""Turns a case into a stand-alone script for an upstream report."""

import importlib.util
import math
import shlex
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from packaging.version import Version

from distrepro import frameworks
from distrepro.cases.code.inlining import Inliner
from distrepro.cases.model import Case, CaseFile
from distrepro.cases.reading import MAX_CASE_BYTES
from distrepro.errors import UserError
from distrepro.files import read_bounded
from distrepro.grouping import grouped
from distrepro.ranks.worker import current_task
from distrepro.results.model import Result
from distrepro.results.ranges import deciding_first, release_version
from distrepro.text import one_line, printable

_WIDTH = 110
_CASE_MODULE = "distrepro_repros.exported_case"
_CONTEXT_MODULE = current_task.__name__
# A script cannot time its control and stretch its limits, so they leave room for a slow machine.
_LEAST_SECONDS, _LEAST_HANG_SECONDS, _MOST_SECONDS = 120, 20, 86_400
_ONLY_FOR_JAX = ("JAX_PLATFORMS", "DECOUPLE_GCLOUD", "TPU_SKIP_MDS_QUERY", "NO_GCE_CHECK")
_ARGUMENTS = {
    "rank": "rank",
    "world_size": "world_size",
    "rank_device": 'torch.device("cpu")',
    "shared_tmp_path": "folder.parent",
    "component": "find_component()",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def export_case(case: CaseFile, versions_run: Sequence[Result], file_name: str | None = None) -> str:
    """A script that fails where the case is affected, and imports nothing of distrepro."""
    if case.case.check_races:
        raise UserError(f"{case.id} cannot be exported: it needs the check of races, which a script lacks")
    source = importlib.util.decode_source(read_bounded(case.path, MAX_CASE_BYTES))
    inliner = Inliner({_CONTEXT_MODULE: _render("exported_context")}, case.path.parent)
    if case.case.framework == "torch":  # without the half that serves JAX
        inliner.replace("distrepro.invariants.exchange", "_gather_with_jax", by=f"{_CONTEXT_MODULE}.no_group")
    try:
        inliner.add_whole(_CASE_MODULE, source, unless_used=("CASE", "fix", "workaround"))
        main = inliner.add("distrepro.exported_main", _main_source(case, inliner), "main")
    except (UserError, SyntaxError) as error:
        raise UserError(f"{case.id} cannot be exported: {error}") from error
    parts = inliner.parts()
    head = [
        _docstring(case, versions_run, file_name or f"{case.id.replace('-', '_').replace('.', '_')}.py"),
        "\n".join(parts.standard_imports),
        "\n".join(_settings(case.case)),
        "\n".join(parts.other_imports),
    ]
    guard = f'if __name__ == "__main__":\n    {main}()\n'
    return "\n\n\n".join(["\n\n".join(filter(None, head)), parts.code, guard])


def _render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.py.j2").render(values)


def _world_size(case: Case) -> int:
    return 2 if 2 in case.world_sizes else min(case.world_sizes)


def _command(case: Case) -> str:
    return "python" if case.framework == "jax" else f"torchrun --nproc-per-node {_world_size(case)}"


def _main_source(file: CaseFile, inliner: Inliner) -> str:
    case = file.case
    values = _ARGUMENTS | ({"rank_device": "jax.local_devices()[0]"} if case.framework == "jax" else {})
    asked = file.control_arguments + file.trigger_arguments
    given = [f"{name}={value}" for name, value in values.items() if name in asked]
    places = [tuple(place.split(":")) for place in case.component]
    start = frameworks.package(case.package).start
    least = _LEAST_HANG_SECONDS if case.kind == "hang" else _LEAST_SECONDS
    seconds = math.ceil(min(case.timeout, _MOST_SECONDS))
    return _render(
        "exported",
        case=case,
        is_jax=case.framework == "jax",
        start=start,
        may_skip=inliner.uses("distrepro.cases.model", "NotOffered"),
        restarts=inliner.uses(_CONTEXT_MODULE, "next_restart"),
        steps=[(step, repr(variant)) for step, variant in _steps(file)],
        given=[*given, "**variant"],
        control_seconds=max(seconds, _LEAST_SECONDS),
        trigger_seconds=max(seconds, least),
        command=_command(case),
        world_size=_world_size(case),
        world_sizes=repr([str(size) for size in case.world_sizes]),
        places=map(repr, places),
        modules=repr(list(dict.fromkeys(module.partition(".")[0] for module, _ in places))),
        not_installed=repr(f"{case.package} is not installed"),
        absent=repr(f"nothing to run: this release has no {places[0][1] if places else ''}"),
    )


def _steps(case: CaseFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each trigger after its control. Variants that look alike to the control share one."""
    controlled = []
    for variant in case.variants():
        seen_by_control = {name: value for name, value in variant.items() if name in case.control_arguments}
        if seen_by_control not in controlled:
            controlled.append(seen_by_control)
            yield "control", seen_by_control
        yield "trigger", variant


def _settings(case: Case) -> Iterator[str]:
    settings = frameworks.package(case.package).variables_for("gloo")
    yield "os.environ.update(  # stay on the CPU, and on this machine"
    if case.framework == "jax":
        settings["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={case.devices}"
    else:
        settings = {name: value for name, value in settings.items() if name not in _ONLY_FOR_JAX}
        yield '    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",'
    yield from (f"    {name}={value!r}," for name, value in settings.items())
    yield ")"


def _docstring(file: CaseFile, results: Sequence[Result], file_name: str) -> str:
    case = file.case
    needs = ", ".join(dict.fromkeys([case.package, case.framework, *case.installs]))
    paragraphs = [
        "\n".join(filter(None, [_wrapped(f"{case.package}: {case.title}"), case.link])),
        file.description,
        _wrapped(f"Workaround: {case.workaround}") if case.workaround else "",
        f"    {_command(case)} {shlex.quote(file_name)}",
        _wrapped(
            f"It runs on the CPU and needs {needs}. `control` should pass; `trigger` fails where the bug is."
        ),
        "\n".join(_versions(case, results)),
    ]
    text = printable("\n\n".join(filter(None, paragraphs)))
    return '"""' + text.replace("\\", "\\\\").replace('"""', r"\"\"\"") + '\n"""'


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH - 3, initial_indent=indent, subsequent_indent=indent * 2, break_on_hyphens=False
    )


def _versions(case: Case, results: Sequence[Result]) -> Iterator[str]:
    """Only what was run, on as many ranks as the script starts."""
    size = _world_size(case)
    own = [result for result in results if (result.package, result.case) == (case.package, case.id)]
    run = [result for result in own if result.world_size == size and result.version and not result.inferred]
    if not run:
        return
    yield f"Versions of {case.package} that were run, on {size} ranks:"
    by_version = grouped(run, lambda result: result.commit or release_version(result) or result.version)
    run = [deciding_first(group)[0] for group in by_version.values()]
    run.sort(key=lambda result: (bool(result.commit), release_version(result) or Version("0")))
    for verdict in ("affected", "not-affected", "absent", "inconclusive"):
        labels = [
            f"commit {r.commit[:10]}" if r.commit else str(r.version) for r in run if r.verdict == verdict
        ]
        if labels:
            listed = ", ".join(one_line(label, 60) for label in dict.fromkeys(labels))
            yield _wrapped(f"{verdict.replace('-', ' ')}: {listed}", "  ")
    if shown := next((result for result in reversed(run) if result.verdict == "affected"), None):
        facts = ", ".join(f"{name} {value}" for name, value in shown.environment.items())
        place = f"commit {shown.commit[:10]}" if shown.commit else shown.version
        yield "\n" + _wrapped(one_line(f"Seen on {place}{f' ({facts})' if facts else ''}:"))
        yield _wrapped(one_line(shown.detail), "  ")
