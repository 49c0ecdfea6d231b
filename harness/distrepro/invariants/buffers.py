"""Whether training has left a model's buffers sound, those that are not persistent too."""

from collections.abc import Mapping
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.models import fingerprint, plain_buffers, whole
from distrepro.invariants.norms import Tensor


class BufferCheck:
    """Running statistics rightly differ by rank, and by whether ranks share them, so none is held to a value."""

    def __init__(self, model: Any, group: Any) -> None:
        self._model, self._group = model, group
        self._initial = {name: whole(buffer) for name, buffer in plain_buffers(model)}
        self._begin_alike = self._initial.keys() - self._unlike(self._initial)

    def difference(self, trained: Any, reference: Any) -> str | None:
        """`trained` is a model, or its weights by name. `reference` is the one process's model."""
        if isinstance(trained, Mapping):
            shown = {name: whole(trained[name]) for name in self._initial if name in trained}
            buffers = {name: whole(buffer) for name, buffer in plain_buffers(self._model)} | shown
        else:
            shown = buffers = {name: whole(buffer) for name, buffer in plain_buffers(trained)}
        expected = dict(reference.named_buffers())
        unlike = self._unlike(buffers)
        changed = {name for name, buffer in shown.items() if not self._is_initial(name, buffer)}
        changed = changed.union(*gather(changed, self._group).values())
        for name, buffer in buffers.items():
            may_be_infinite = name in expected and expected[name].isinf().any()  # as a mask is
            may_be_nan = name in expected and expected[name].isnan().any() and name in self._initial
            if buffer.isnan().any() and not (may_be_nan and self._initial[name].isnan().any()):
                return f"the buffer {name} is not finite"
            if buffer.isinf().any() and not may_be_infinite:
                return f"the buffer {name} is not finite"
            if name not in expected or name not in self._begin_alike:
                continue
            if self._is_initial(name, expected[name]):
                if name in unlike:
                    return f"the ranks have diverged in the buffer {name}, which one process does not change"
            elif name in shown and name not in changed:
                return f"the buffer {name} was not updated"
        return None

    def _is_initial(self, name: str, buffer: Tensor) -> bool:
        if name not in self._initial or buffer.shape != self._initial[name].shape:
            return False
        return fingerprint(buffer) == fingerprint(self._initial[name].to(buffer.dtype))

    def _unlike(self, buffers: Mapping[str, Tensor]) -> set[str]:
        own = {name: fingerprint(buffer) for name, buffer in buffers.items()}
        by_rank = gather(own, self._group).values()
        return {name for name in own for theirs in by_rank if theirs.get(name, own[name]) != own[name]}
