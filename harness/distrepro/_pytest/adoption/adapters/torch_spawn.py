"""`torch.multiprocessing.spawn` and `start_processes`."""

import functools
import inspect
import sys
from typing import Any

from distrepro._pytest.adoption.adopter import Adopter
from distrepro._pytest.adoption.launch import Launch, LaunchSpec


def install(adopter: Adopter, module: Any) -> None:
    start, join = module.start_processes, module.ProcessContext.join

    @functools.wraps(start)
    def start_processes(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(start).bind(*arguments, **keywords)
        call.apply_defaults()
        given, contexts = call.arguments, []
        spec = LaunchSpec(given["nprocs"], ["torch"], error_code=1)
        adopter.start(spec, lambda: contexts.append(start(**{**given, "join": False})))
        if not given["join"]:
            return contexts[-1]
        while not contexts[-1].join():
            pass
        return None

    @functools.wraps(join)
    def join_context(context: Any, timeout: float | None = None, *arguments: Any, **keywords: Any) -> Any:
        if not (context.sentinels and (launch := Launch.of(context.processes))):
            return join(context, timeout, *arguments, **keywords)
        with launch.judged(tolerates_faults=True):  # it raises for every exit code but 0
            unjoined = list(context.sentinels.values())
            launch.wait(lambda: any(launch.exit_codes[rank] is not None for rank in unjoined), timeout)
            return join(context, 0, *arguments, **keywords)

    for importer in list(sys.modules.values()):
        if getattr(importer, "__dict__", {}).get("start_processes") is start:
            adopter.patch(importer, "start_processes", start_processes)
    adopter.patch(module.ProcessContext, "join", join_context)
