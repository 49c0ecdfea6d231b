"""The ways in which a rank learns that a call has ended: by its handle, a future, a callback or a poll.

A callback runs on gloo's thread, or at once if the call has already ended. So that this chance decides
nothing, what a callback knows counts only once the rank has waited for that callback.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching.patching import wrap, wrap_everywhere, wrap_virtual_method
from distrepro.ranks.worker.watching.races.pending import PendingCall, PendingCalls

__builtins__ = unmocked.BUILTINS

# A poll answers "not yet" this often, as it would on a slow network, unless the polling has lasted this long.
_REFUSED_POLLS = 16
_LONGEST_REFUSAL = 0.5


@dataclass(eq=False)
class _Milestone:
    """What a handle or a future stands for. Once it is reached, so are the earlier ones."""

    pending_calls: Sequence[PendingCall] = ()
    earlier: list["_Milestone"] = field(default_factory=list)
    polls: int = 0
    first_polled: float = 0.0
    when_unseen: Callable[[PendingCall], None] | None = None  # where its wait is out of sight: for each call

    def and_earlier(self) -> Iterator["_Milestone"]:
        seen, pending = {self}, [self]
        while pending:
            milestone = pending.pop()
            yield milestone
            unseen = set(milestone.earlier) - seen
            seen |= unseen
            pending += unseen

    def open_calls(self) -> list[PendingCall]:
        return [
            pending
            for milestone in self.and_earlier()
            for pending in milestone.pending_calls
            if pending.is_open
        ]

    def follows(self, other: "_Milestone") -> None:
        self.earlier.append(other)
        if self.when_unseen:
            other.lose_sight(self.when_unseen)

    def lose_sight(self, action: Callable[[PendingCall], None]) -> None:
        """Also for the calls that it turns out to follow later, as callbacks run."""
        for milestone in self.and_earlier():
            milestone.when_unseen = action
            for pending in milestone.pending_calls:
                action(pending)


class _ThisThread(threading.local):
    callback: _Milestone | None = None  # the end of the one that is running


class Waits:
    def __init__(self, pending_calls: PendingCalls) -> None:
        self._pending = pending_calls
        self._milestones: weakref.WeakKeyDictionary[Any, _Milestone] = weakref.WeakKeyDictionary()
        self._thread = _ThisThread()

    @property
    def in_callback(self) -> bool:
        return self._thread.callback is not None

    def install(self, torch: Any) -> None:
        bindings = torch._C._distributed_c10d
        self._work_type, self._group_type = bindings.Work, bindings.ProcessGroup
        self._future_type = torch._C.Future
        of_work = {
            **dict.fromkeys(("wait", "synchronize", "block_current_stream"), self._wait_for_work),
            **dict.fromkeys(("get_future", "get_future_result"), self._get_future),
            "is_completed": self._poll,
            "boxed": self._leave_to_cpp,
        }
        for name in of_work.keys() & vars(bindings.Work):
            wrap_virtual_method(bindings.Work, name, of_work[name])
        wrap(torch._C.Future, "wait", self._wait)
        wrap(torch._C.Future, "done", self._poll)
        wrap(torch._C.Future, "then", self._then)
        wrap(torch._C.Future, "add_done_callback", self._add_done_callback)
        wrap(torch._C.Future, "set_result", self._signal)
        wrap_everywhere(torch._C, "wait", self._wait)
        wrap_everywhere(torch._C, "_collect_all", self._collect_all)
        wrap_everywhere(bindings, "_create_work_from_future", self._leave_to_cpp)
        wrap_everywhere(bindings, "_register_comm_hook", self._register_comm_hook)
        # Events, queues, semaphores and Python's own futures are all made of conditions.
        wrap(threading.Condition, "notify", self._signal)
        wrap(threading.Condition, "__exit__", self._wait)
        wrap(threading.Event, "is_set", self._is_set)

    def expect(self, handle: Any, pending_calls: Sequence[PendingCall]) -> None:
        """A process group has returned `handle` for these calls."""
        for pending in pending_calls:
            if handle is None:  # NCCL gives none for a synchronous call
                self._pending.finish(pending)
            elif type(handle) is self._work_type:
                pending.handle = handle
            else:
                self._pending.forget(pending)
        if type(handle) is self._work_type:
            self._milestones[handle] = _Milestone(pending_calls)

    def _milestone(self, awaitable: Any) -> _Milestone:
        return self._milestones.setdefault(awaitable, _Milestone())

    def _reach(self, awaitable: Any) -> None:
        if not (milestone := self._milestones.get(awaitable)):
            return
        if self._thread.callback:
            self._thread.callback.follows(milestone)
            return
        known = len(milestone.earlier)
        for pending in milestone.open_calls():
            self._pending.finish(pending)
        del milestone.earlier[:known]  # or those of a queue would pile up

    def _wait(self, method: Any, awaitable: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(awaitable, *arguments, **keywords)
        finally:
            self._reach(awaitable)

    def _wait_for_work(self, method: Any, work: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._reach(work)  # first, since gloo copies some results as it waits
        return method(work, *arguments, **keywords)

    def _is_set(self, method: Any, event: Any) -> Any:
        if answer := method(event):
            self._reach(event._cond)
        return answer

    def _poll(self, method: Any, awaitable: Any) -> bool:
        milestone = self._milestone(awaitable)
        pending_calls = [] if self.in_callback else milestone.open_calls()
        for pending in pending_calls:
            if pending.may_end_unseen:  # the rank may know already, and "not yet" would then be untrue
                self._pending.forget(pending)
        if any(pending.is_open for pending in pending_calls):
            milestone.polls += 1
            milestone.first_polled = milestone.first_polled or Real.monotonic()
            is_recent = Real.monotonic() - milestone.first_polled < _LONGEST_REFUSAL
            if milestone.polls == 1 or (milestone.polls <= _REFUSED_POLLS and is_recent):
                return False
        if not method(awaitable):
            return False
        self._reach(awaitable)
        return True

    def _get_future(self, method: Any, work: Any) -> Any:
        if self._is_in_python_backend():
            return self._leave_to_cpp(method, work)
        future = method(work)
        self._milestones[future] = self._milestone(work)
        return future

    def _is_in_python_backend(self) -> bool:
        """That is, in a subclass of `ProcessGroup` or `Work`, whose caller may be C++."""
        frame: Any = Real.getframe()
        while frame:
            code = frame.f_code
            for base in (self._work_type, self._group_type):
                is_method = code.co_name in vars(base) and code.co_argcount
                if is_method and base in type(frame.f_locals.get(code.co_varnames[0])).__mro__[1:]:
                    return True
            frame = frame.f_back
        return False

    def _collect_all(self, function: Any, futures: Any) -> Any:
        future = function(futures)
        self._milestone(future).earlier += map(self._milestone, futures)
        return future

    def _then(self, method: Any, future: Any, callback: Any) -> Any:
        end = _Milestone(earlier=[self._milestone(future)])
        following = method(future, self._as_callback(callback, end))
        self._milestones[following] = end
        return following

    def _add_done_callback(self, method: Any, future: Any, callback: Any) -> None:
        """It gives nothing to wait for, so the callback may tell the rank by any means, such as a flag."""
        end = _Milestone(earlier=[self._milestone(future)])
        end.lose_sight(_excuse)
        method(future, self._as_callback(callback, end))

    def _as_callback(self, function: Any, end: _Milestone) -> Callable[[Any], Any]:
        def callback(done: Any) -> Any:
            outer, self._thread.callback = self._thread.callback, end
            try:
                return function(done)
            finally:
                self._thread.callback = outer

        return callback

    def _signal(self, method: Any, awaitable: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if self._thread.callback:
            self._milestone(awaitable).follows(self._thread.callback)
        return method(awaitable, *arguments, **keywords)

    def _leave_to_cpp(self, method: Any, awaitable: Any) -> Any:
        """The wait will be out of sight."""
        self._milestone(awaitable).lose_sight(self._pending.forget)
        return method(awaitable)

    def _register_comm_hook(self, register: Any, reducer: Any, state: Any, comm_hook: Any) -> None:
        """DDP waits in C++ for the future that its hook returns."""

        def hook(state: Any, bucket: Any) -> Any:
            future = comm_hook(state, bucket)
            if isinstance(future, self._future_type):  # otherwise DDP says what is wrong
                self._milestone(future).lose_sight(self._pending.forget)
            return future

        register(reducer, state, hook)


def _excuse(pending: PendingCall) -> None:
    pending.may_end_unseen = True
