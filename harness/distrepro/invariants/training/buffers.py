"""Whether training has left a model's buffers sound, those that are not persistent too."""

from collections.abc import Mapping
from typing import Any

from distrepro.invariants.exchange import gather
from distrepro.invariants.training.models import fingerprint, plain_buffers, whole
from distrepro.invariants.training.norms import Tensor


class BufferCheck:
    """Running statistics rightly differ by rank, or are shared in many ways, so none has one right value."""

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
            if self._is_spoilt(name, buffer, expected.get(name)):
                return f"the buffer {name} is not finite"
            if name not in expected or name not in self._begin_alike:
                continue
            if self._is_initial(name, expected[name]):
                if name in unlike:
                    return f"the ranks have diverged in the buffer {name}, which one process does not change"
            elif name in shown and name not in changed:
                return f"the buffer {name} was not updated"
        return None

    def _is_spoilt(self, name: str, buffer: Tensor, expected: Tensor | None) -> bool:
        """A mask may hold infinities, and a buffer may begin as NaN to say that it is not set."""
        if expected is None:
            return not buffer.isfinite().all()
        may_be_nan = name in self._initial and self._initial[name].isnan().any() and expected.isnan().any()
        return bool(
            (buffer.isnan().any() and not may_be_nan) or (buffer.isinf().any() and not expected.isinf().any())
        )

    def _is_initial(self, name: str, buffer: Tensor) -> bool:
        if name not in self._initial or buffer.shape != self._initial[name].shape:
            return False
        return fingerprint(buffer) == fingerprint(self._initial[name].to(buffer.dtype))

    def _unlike(self, buffers: Mapping[str, Tensor]) -> set[str]:
        own = {name: fingerprint(buffer) for name, buffer in buffers.items()}
        by_rank = gather(own, self._group).values()
        return {name for name in own for theirs in by_rank if theirs.get(name, own[name]) != own[name]}
