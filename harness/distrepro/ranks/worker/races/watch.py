"""Sees every operator from a dispatch mode, and every wait that Python makes.

A call counts only if Python made it and got the handle. DDP and the functional collectives call and wait in
C++, where the wait cannot be seen.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from distrepro.ranks.worker import c10d, unmocked
from distrepro.ranks.worker.import_hooks import when_imported
from distrepro.ranks.worker.messages import Place, Raced
from distrepro.ranks.worker.races import operators, regions
from distrepro.ranks.worker.races.flights import Flight, Flights, Use
from distrepro.ranks.worker.unmocked import Real

__builtins__ = unmocked.BUILTINS

_WAITS = ("wait", "synchronize", "block_current_stream")
# After these the wait may be out of sight. What `is_completed` answers depends on timing, so it is not used.
_HAND_OVERS = ("get_future", "get_future_result", "is_completed", "boxed")
_READS_WITHOUT_OPERATOR = ("tolist", "numpy", "__repr__")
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
        self._flights = Flights(lambda first, second: regions.overlap(self._torch, first, second))
        self._calling = threading.local()  # its `begun` is a list while Python calls a process group
        self._batches: dict[int, list[Flight]] = {}  # by group, the calls that will share one handle

    def start(self) -> None:
        when_imported("torch", self._install)

    def end_task(self) -> None:
        for flight in self._flights.unfinished():
            if not any(file.endswith(_NEVER_WAITING) for file, _, _ in flight.place.frames[-3:]):
                self._report(Raced(flight.place, ordered_by=flight.overtaken_by))
        self.forget()
        self._has_told = False

    def forget(self) -> None:
        """After an exception, which may have cut a wait off, and whose report shows tensors."""
        self._flights.clear()

    def _install(self, torch: Any) -> None:
        self._torch, self._folder = torch, f"{torch.__path__[0]}{os.sep}"
        bindings = torch._C._distributed_c10d
        self._group_type, self._work_type = bindings.ProcessGroup, bindings.Work
        for name, method in list(vars(self._group_type).items()):
            if name == "_start_coalescing":
                _wrap(self._group_type, name, self._start_batch)
            elif "Work" in (method.__doc__ or "").rpartition(") -> ")[2].partition("\n")[0]:
                _wrap(self._group_type, name, self._end_batch if name == "_end_coalescing" else self._call)
        for name in vars(self._work_type).keys() & {*_WAITS, *_HAND_OVERS}:
            _wrap(self._work_type, name, self._wait if name in _WAITS else self._hand_over)
        readers = {name: self._reader(name, getattr(torch.Tensor, name)) for name in _READS_WITHOUT_OPERATOR}
        for name, reader in readers.items():
            setattr(torch.Tensor, name, reader)
        mode = self._mode = _mode(torch, self._see)  # torch 2.6 frees a popped mode that nobody else holds
        entries = (self._call, self._wait, self._hand_over, mode.__torch_dispatch__, readers["tolist"])
        c10d.hide_from_compiler(torch, [each.__code__ for each in (*entries, _Wrapped.__get__)])
        # Not by `with`, whose flags would have torch.compile run everything eagerly.
        torch._C._push_on_torch_dispatch_stack(mode)

    def _call(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> Any:
        begun: list[Flight] = []
        self._calling.begun = begun
        try:
            handle = method(group, *arguments, **keywords)
        finally:
            self._calling.begun = None
        for flight in begun:
            self._flights.begin(flight)
        if id(group) in self._batches:
            self._batches[id(group)] += begun
        else:
            self._await(handle, begun)
        return handle

    def _start_batch(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> None:
        method(group, *arguments, **keywords)
        self._batches[id(group)] = []

    def _end_batch(self, method: Any, group: Any, /, *arguments: Any, **keywords: Any) -> Any:
        begun = self._batches.pop(id(group), [])
        handle = method(group, *arguments, **keywords)
        self._await(handle, begun)
        return handle

    def _await(self, handle: Any, begun: Sequence[Flight]) -> None:
        if type(handle) is self._work_type:
            self._flights.hand_out(handle, begun)
            return
        for flight in begun:  # NCCL gives no handle for a synchronous call
            (self._flights.finish if handle is None else self._flights.forget)(flight)

    def _wait(self, method: Any, handle: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for flight in self._flights.take_back(handle):  # first, since gloo copies some results as it waits
            self._flights.finish(flight)
        return method(handle, *arguments, **keywords)

    def _hand_over(self, method: Any, handle: Any, /, *arguments: Any, **keywords: Any) -> Any:
        for flight in self._flights.take_back(handle):
            self._flights.forget(flight)
        return method(handle, *arguments, **keywords)

    def _reader(self, name: str, method: Any) -> Any:
        @functools.wraps(method)
        def read(tensor: Any, /, *arguments: Any, **keywords: Any) -> Any:
            if self._flights.by_storage:
                self._check(name.strip("_"), self._uses([(tensor, False)]))
            return method(tensor, *arguments, **keywords)

        return read

    def _see(self, mode: Any, operator: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if operator.namespace == "c10d":
            self._see_collective(operator, arguments)
        elif self._flights.by_storage and hasattr(operator, "_schema"):
            name = operator._schema.name.partition("::")[2]
            if name == "wait_tensor":  # `_register_work` may have given it a handle of ours
                for use in self._uses([(arguments[0], False)]):
                    for flight in self._flights.clashing_with(use):
                        self._flights.finish(flight)
            elif self._is_made_of_others(operator) and self._uses([(arguments, False)]):
                with mode:  # as under inference_mode. Its parts show whether `reshape`, say, copies.
                    return operator._op_dk(
                        self._torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords
                    )
            else:
                self._check(name, self._uses(operators.touched_by(operator, arguments, keywords)))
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
        uses = self._uses(operators.touched_by_collective(name, given, group.rank()), everything=True)
        queue = None if "tag" in given else group
        self._check(title, uses, queue)
        if (begun := getattr(self._calling, "begun", None)) is not None:
            begun.append(Flight(self._place(title), uses, queue))

    def _uses(self, touches: Iterable[operators.Touch], everything: bool = False) -> list[Use]:
        """Unless asked for everything, only those of a storage that is in flight."""
        with self._torch._C.DisableTorchFunction():
            return [
                Use(key, regions.region_of(tensor), writes, c10d.tensor_text(tensor))
                for argument, writes in touches
                for tensor in regions.plain_tensors(self._torch, argument)
                if (key := regions.storage_key(tensor)) in self._flights.by_storage or everything
            ]

    def _check(self, name: str, uses: Sequence[Use], queue: object = None) -> None:
        """Of several clashes, one that NCCL's order would not mend comes first."""
        if self._has_told or not uses:
            return
        with self._torch._C.DisableTorchFunction():
            clashes = [(use, flight) for use in uses for flight in self._flights.clashing_with(use)]
        races = []
        for use, flight in sorted(clashes, key=lambda clash: not clash[0].writes):
            place = self._place(name)
            ordered_by = place if queue is not None and queue is flight.queue else flight.overtaken_by
            action = f"{'wrote' if use.writes else 'read'} {use.text}"
            races.append(Raced(flight.place, place, action, ordered_by))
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


class _Wrapped:
    """A method of a C++ class. Subclasses get the original, or pybind11 would call this as their override."""

    def __init__(self, owner: type, method: Any, wrapper: Callable[..., Any]) -> None:
        self._owner, self._method, self._wrapper = owner, method, wrapper

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        if kind is not self._owner:
            return self._method.__get__(instance, kind)
        unbound = self._method.__get__(None, kind)
        return functools.partial(self._wrapper, unbound, *([] if instance is None else [instance]))


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, _Wrapped(owner, vars(owner)[name], wrapper))
