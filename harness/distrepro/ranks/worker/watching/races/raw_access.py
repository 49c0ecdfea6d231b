"""The uses of a tensor's memory that pass through no operator: copying it out, and freeing it."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distrepro.ranks.worker import unmocked
from distrepro.ranks.worker.unmocked import Real
from distrepro.ranks.worker.watching import c10d
from distrepro.ranks.worker.watching.patching import wrap, wrap_everywhere, wrap_on_instances
from distrepro.ranks.worker.watching.races.pending import PendingCalls, Use, uses_of

__builtins__ = unmocked.BUILTINS

_READERS = ("tolist", "numpy", "__repr__", "__dlpack__")
# An address is mostly just compared. A function that names one of these, as safetensors does, follows it.
_FOLLOWS_ADDRESSES = frozenset({"ctypes", "string_at", "memmove", "from_address", "c_void_p", "POINTER"})
RESIZERS = frozenset({"set_", "resize_", "resize_as_", "resize_storage_bytes_"})


class _ThisThread(threading.local):
    is_copying = False
    taken_apart: Sequence[Use] = ()  # the tensor whose storage a pickler will come to next


class RawAccess:
    def __init__(self, pending_calls: PendingCalls, check: Callable[[str, Sequence[Use]], None]) -> None:
        self._pending, self._check = pending_calls, check
        self._thread = _ThisThread()

    @property
    def is_copying(self) -> bool:
        """A deep copy takes the whole storage, but shows only the part that has been checked."""
        return self._thread.is_copying

    def install(self, torch: Any) -> None:
        self._torch = torch
        for name in _READERS:
            wrap(torch.Tensor, name, functools.partial(self._read, name.strip("_")))
        wrap(torch.Tensor, "_reduce_ex_internal", self._take_apart)
        wrap_everywhere(torch.serialization, "location_tag", self._save_storage)
        wrap(torch.Tensor, "data_ptr", self._data_ptr)
        wrap(torch.Tensor, "__setattr__", self._set_attribute)
        wrap_on_instances(torch.Tensor, "__deepcopy__", self._deep_copy)
        wrap(torch.UntypedStorage, "resize_", self._resize_storage)

    def see_resize(self, name: str, tensor: Any, *others: Any) -> None:
        """For the operators in `RESIZERS`, whose schemas do not show that they free memory."""
        if name == "set_":
            self._see_replacement(name, tensor, others[0] if len(others) == 1 else None)
            return
        for use in self._uses(tensor):
            storage = use.region.storage
            if name == "resize_storage_bytes_":
                self._see_free(name, storage)
                continue
            count = (others[0].shape if name == "resize_as_" else self._torch.Size(others[0])).numel()
            if use.region.start + count * use.region.item_size > storage.nbytes():  # it moves to new memory
                self._see_free(name, storage)
            elif count != tensor.numel():
                self._see_replacement(name, tensor, None)

    def _uses(self, tensor: Any) -> list[Use]:
        in_flight = self._pending.by_storage
        return uses_of(self._torch, [(tensor, False)], in_flight) if in_flight else []

    def _read(self, name: str, method: Any, tensor: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._check(name, self._uses(tensor))
        return method(tensor, *arguments, **keywords)

    def _take_apart(self, method: Any, tensor: Any, protocol: int) -> Any:
        """No read yet: `copy.copy` does this too."""
        parts = method(tensor, protocol)
        self._thread.taken_apart = self._uses(tensor)
        return parts

    def _save_storage(self, function: Any, storage: Any) -> Any:
        """All of it is written, but a tensor that is loaded shows only its own part."""
        key = getattr(storage, "_cdata", 0)
        shown = [use for use in self._thread.taken_apart if use.storage == key]
        self._thread.taken_apart = ()
        whole = [replace(use, verb="read") for use in self._pending.uses_of_storage(key)]
        self._check("torch.save or pickle", shown or whole)
        return function(storage)

    def _data_ptr(self, method: Any, tensor: Any) -> Any:
        frame: Any = Real.getframe()
        while frame and frame.f_code.co_filename.startswith(c10d.OWN_FOLDER):
            frame = frame.f_back
        if frame and self._pending.by_storage and not _FOLLOWS_ADDRESSES.isdisjoint(frame.f_code.co_names):
            self._check("data_ptr", self._uses(tensor))
        return method(tensor)

    def _deep_copy(self, method: Any, tensor: Any, memo: Any) -> Any:
        self._check("deepcopy", self._uses(tensor))
        outer, self._thread.is_copying = self._thread.is_copying, True
        try:
            return method(tensor, memo)
        finally:
            self._thread.is_copying = outer

    def _set_attribute(self, method: Any, tensor: Any, name: str, value: Any) -> None:
        if name == "data":
            self._see_replacement(".data =", tensor, value)
        super(self._torch.Tensor, tensor).__setattr__(name, value)  # a later base class may have its own

    def _resize_storage(self, method: Any, storage: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self._see_free("resize_", storage)
        return method(storage, *arguments, **keywords)

    def _see_free(self, name: str, storage: Any) -> None:
        held = self._pending.uses_of_storage(storage._cdata)
        self._check(name, [replace(use, verb="freed") for use in held])

    def _see_replacement(self, name: str, tensor: Any, source: Any) -> None:
        """A call keeps the very tensor that it was given, and so its memory. Any other view may let go."""
        for use in self._uses(tensor):
            is_given = any(held.tensor is tensor for held in self._pending.uses_of_storage(use.storage))
            stays = any(new.covers_the_same_as(use) for new in self._uses(source))
            if is_given and not stays:
                self._check(name, [replace(use, verb="freed")])
