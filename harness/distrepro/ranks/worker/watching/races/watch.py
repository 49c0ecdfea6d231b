"""Sees every operator from a dispatch mode, and every call of a process group that Python makes.

A call counts only if Python made it and got the handle. DDP and the functional collectives call and wait in
C++, where the wait cannot be seen.
"""

import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.messages import Place, Raced
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching import c10d, patching
from distrepro.ranks.worker.watching.import_hooks import when_imported
from distrepro.ranks.worker.watching.races import indexing, operators, regions
from distrepro.ranks.worker.watching.races.pending import PendingCall, PendingCalls, Use, uses_of
from distrepro.ranks.worker.watching.races.raw_access import RESIZERS, RawAccess
from distrepro.ranks.worker.watching.races.waits import Waits

__builtins__ = unmocked.BUILTINS

# For uneven inputs these tell the ranks that have run out, and drop the handle or leave it to C++.
_NEVER_WAITING = ("/torch/distributed/algorithms/join.py", "/torch/nn/parallel/distributed.py")
_MOST_FRAMES = 12


class RaceWatch:
    """Tells of the first race in each task."""

    def __init__(self, tell: Callable[[Raced], None]) -> None:
        self._tell = tell
        self._pid = Real.getpid()
        self._has_told = False
        self._torch: Any = None
        self._pending = PendingCalls(
            lambda first, second: regions.overlap(self._torch, first, second), self._report
        )
        self._waits = Waits(self._pending)
        self._raw_access = RawAccess(self._pending, self._check)
        self._calling = threading.local()  # its `begun` is a list while Python calls a process group
        self._batches: dict[int, list[PendingCall]] = {}  # by group, the calls that will share one handle

    def start(self) -> None:
        when_imported("torch", self._install)

    def end_task(self) -> None:
        for pending in self._pending.unfinished():
            never_waits = any(file.endswith(_NEVER_WAITING) for file, _, _ in pending.place.frames[-3:])
            if not (never_waits or pending.may_end_unseen):
                self._report(Raced(pending.place, ordered_by=pending.overtaken_by))
        self.forget()
        self._has_told = False

    def forget(self) -> None:
        """After an exception, which may have cut a wait off, and whose report shows tensors."""
        self._pending.clear()

    def _install(self, torch: Any) -> None:
        self._torch, self._folder = torch, f"{torch.__path__[0]}{os.sep}"
        self._group_type = torch._C._distributed_c10d.ProcessGroup
        for name, method in list(vars(self._group_type).items()):
            if name == "_start_coalescing":
                patching.wrap_virtual_method(self._group_type, name, self._start_batch)
            elif name == "_end_coalescing":
                patching.wrap_virtual_method(self._group_type, name, self._end_batch)
            elif "Work" in (method.__doc__ or "").rpartition(") -> ")[2].partition("\n")[0]:
                patching.wrap_virtual_method(self._group_type, name, self._call)
        self._waits.install(torch)
        self._raw_access.install(torch)
        mode = self._mode = _mode(torch, self._see)  # torch 2.6 frees a popped mode that nobody else holds
        c10d.hide_from_compiler(torch, [*patching.entry_points, mode.__torch_dispatch__.__code__])
        # Not by `with`, whose flags would have torch.compile run everything eagerly.
        torch._C._push_on_torch_dispatch_stack(mode)

    def _call(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> Any:
        begun: list[PendingCall] = []
        self._calling.begun = begun
        try:
            handle = method(group, *arguments, **keywords)
        finally:
            self._calling.begun = None
        for pending in begun:
            self._pending.begin(pending)
        if id(group) in self._batches:
            self._batches[id(group)] += begun
        else:
            self._waits.expect(handle, begun)
        return handle

    def _start_batch(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> None:
        method(group, *arguments, **keywords)
        self._batches[id(group)] = []

    def _end_batch(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> Any:
        begun = self._batches.pop(id(group), [])
        handle = method(group, *arguments, **keywords)
        self._waits.expect(handle, begun)
        return handle

    def _see(self, mode: Any, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._waits.in_callback or self._raw_access.is_copying:
            return operator(*arguments, **keywords)
        in_flight = self._pending.by_storage
        if operator.namespace == "c10d":
            self._see_collective(operator, arguments)
        elif in_flight and hasattr(operator, "_schema"):
            name = operator._schema.name.partition("::")[2]
            if name == "wait_tensor":  # `_register_work` may have given it a handle of ours
                for use in uses_of(self._torch, [(arguments[0], False)], in_flight):
                    for pending in self._pending.clashing_with(use):
                        self._pending.finish(pending)
            elif name in RESIZERS and operator.namespace in ("aten", "inductor"):
                self._raw_access.see_resize(name, *arguments)
            elif self._is_made_of_others(operator) and uses_of(self._torch, [(arguments, False)], in_flight):
                with mode:  # as under inference_mode. Its parts show whether `reshape`, say, copies.
                    return operator._op_dk(
                        self._torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords
                    )
            else:
                uses = uses_of(self._torch, operators.touched_by(operator, arguments, keywords), in_flight)
                is_indexing = operator.namespace == "aten" and name in indexing.MARKERS
                if is_indexing and uses and uses[0].tensor is arguments[0]:
                    picked = indexing.picked_offsets(self._torch, name, arguments)
                    uses[0] = replace(uses[0], region=replace(uses[0].region, picked=picked))
                self._check(name, uses)
        return operator(*arguments, **keywords)

    @functools.cache  # noqa: B019 (there is one watch for the life of the process)
    def _is_made_of_others(self, operator: Any) -> bool:
        core = self._torch._C
        has_kernel = functools.partial(core._dispatch_has_kernel_for_dispatch_key, operator.name())
        is_dispatched = core._dispatch_has_kernel(operator.name())
        return bool(is_dispatched and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"))

    def _see_collective(self, operator: Any, arguments: Sequence[Any]) -> None:
        name = operator._schema.name.partition("::")[2]
        if name not in c10d.OPERATORS:
            return
        given = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=False))
        group, title = self._group_type.unbox(given["process_group"]), c10d.OPERATORS[name].title
        uses = uses_of(self._torch, operators.touched_by_collective(name, given, group.rank()))
        queue = None if "tag" in given else group
        self._check(title, uses, queue)
        if (begun := getattr(self._calling, "begun", None)) is not None:
            begun.append(PendingCall(self._place(title), uses, queue))

    def _check(self, name: str, uses: Sequence[Use], queue: object = None) -> None:
        """Of several clashes, one that NCCL's order would not mend comes first."""
        if self._has_told or not uses or self._waits.in_callback:
            return
        with self._torch._C.DisableTorchFunction():
            clashes = [(use, pending) for use in uses for pending in self._pending.clashing_with(use)]
        races = []
        for use, pending in sorted(clashes, key=lambda clash: not clash[0].writes):
            place = self._place(name)
            ordered_by = place if queue is not None and queue is pending.queue else pending.overtaken_by
            race = Raced(pending.place, place, f"{use.verb} {use.text}", ordered_by)
            if pending.may_end_unseen:
                pending.suspicion = pending.suspicion or race
            else:
                races.append(race)
        if races:
            self._report(min(races, key=lambda race: race.ordered_by is not None))

    def _place(self, name: str) -> Place:
        frames: list[tuple[str, int, str]] = []
        frame: Any = Real.getframe()
        while frame and len(frames) < _MOST_FRAMES:
            if not frame.f_code.co_filename.startswith(c10d.OWN_FOLDER):
                frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        return Place(name, c10d.caller(self._folder), frames[::-1])

    def _report(self, race: Raced) -> None:
        if not self._has_told and Real.getpid() == self._pid:  # a test's own fork is no rank
            self._has_told = True
            self._tell(race)


def _mode(torch: Any, see: Callable[..., Any]) -> Any:
    class Mode(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # torch's way to do that imports the compiler, which takes seconds

        def __torch_dispatch__(
            self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            return see(self, operator, arguments, keywords or {})

    return Mode()
