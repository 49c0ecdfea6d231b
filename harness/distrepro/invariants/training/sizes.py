"""How many rows or tokens each micro-batch's loss is a mean of, read from the loss's autograd graph."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from distrepro.invariants.training.norms import Tensor

_PADDING = -100
_MEAN, _SUM = 1, 2  # torch's codes for a loss function's `reduction`


class Term(NamedTuple):
    """One sum or mean in a loss."""

    denominator: float
    counts_labels: bool = False


def terms_of(loss: Tensor) -> list[Term]:
    return list(_terms(loss.grad_fn, 1.0, 1.0))


def sizes_of(batches: Sequence[Any], terms: Sequence[list[Term]]) -> list[float]:
    """`terms` are those of each batch's loss. One that is alike in all, as a penalty is, has no say."""
    longest = max(terms, key=len)
    columns = [[own[place].denominator if own else 0.0 for own in terms] for place in _shared_places(terms)]
    varying = [column for column in columns if len(set(column)) > 1]
    if varying:
        if not all(_are_proportional(varying[0], column) for column in varying):
            raise ValueError(
                f"pass size: the loss adds up means over different numbers of items, {varying}, "
                "so it does not tell how much each micro-batch counts"
            )
        return varying[0]
    is_padded = any(_is_padded(batch) for batch in batches)
    if columns and any(term.counts_labels or (is_padded and term.denominator > 1) for term in longest):
        return [1.0] * len(batches)
    if is_padded and len(batches) > 1:
        raise ValueError(
            "pass size: labels are padded with -100, and the loss does not show what it divides by"
        )
    return [0.0 if is_empty(batch) else float(_rows(batch)) for batch in batches]


def _rows(batch: Any) -> int:
    for array in _arrays(batch):
        return int(array.shape[0])
    raise ValueError("a batch has no tensor whose rows could be counted: pass size")


def is_empty(batch: Any) -> bool:
    """It has no rows, or nothing but padding for labels."""
    arrays = list(_arrays(batch))
    if arrays and not len(arrays[0]):
        return True
    padded = [array for array in arrays if _has_padding(array)]
    return bool(padded) and all((array == _PADDING).all() for array in padded)


def _shared_places(terms: Sequence[list[Term]]) -> range:
    """Terms can be paired only if all losses have equally many. A batch that is empty has none."""
    counts = {len(own) for own in terms if own}
    return range(counts.pop() if len(counts) == 1 else 0)


def _are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(one * sum(second), other * sum(first), rel_tol=1e-5) for one, other in pairs)


def _terms(node: Any, divisor: float, factor: float) -> Iterator[Term]:
    """Follows the arithmetic on single numbers back to the reductions that made them."""
    if node is None or not factor:
        return
    kind = node.name().partition("Backward")[0]
    sources = [source for source, _ in node.next_functions if source is not None]
    reduction = getattr(node, "_saved_reduction", None)
    if reduction == _MEAN and kind.startswith("NllLoss"):  # and so cross entropy, shifted or weighted
        yield Term(float(node._saved_total_weight) * divisor, counts_labels=True)
    elif reduction == _MEAN:
        yield Term(node._saved_self.numel() * divisor)
    elif reduction == _SUM:
        yield Term(divisor / factor)
    elif all(_is_number(source) for source in sources):
        divisor *= _constant(node, "Div")
        factor *= _constant(node, "Mul")
        for source in sources:
            yield from _terms(source, divisor, factor)
    elif kind == "Mean" and not sources[0].name().startswith("Stack"):
        yield Term(math.prod(node._saved_self_sym_sizes) * divisor)
    elif kind == "Sum":
        yield Term(divisor * _constant(sources[0], "Div") / factor)
    else:
        yield Term(1.0)


def _is_number(node: Any) -> bool:
    return all(not output.shape for output in node._input_metadata)


def _constant(node: Any, kind: str) -> float:
    """The size of the number that a node of this kind multiplies or divides by, or else 1."""
    if node.name() not in (f"{kind}Backward0", f"{kind}Backward1"):
        return 1.0
    first, *others = (source for source, _ in node.next_functions)
    if first is None and kind == "Mul":
        constant = node._saved_self
    elif first is not None and not any(others):
        constant = node._saved_other
    else:
        return 1.0
    return 1.0 if getattr(constant, "ndim", 0) else abs(float(constant))


def _is_padded(batch: Any) -> bool:
    return any(_has_padding(array) for array in _arrays(batch))


def _has_padding(array: Any) -> bool:
    is_signed = not any(kind in str(array.dtype) for kind in ("uint", "bool"))
    return is_signed and bool((array == _PADDING).any())


def _arrays(batch: Any) -> Iterator[Any]:
    if getattr(batch, "shape", ()):
        yield batch
    elif isinstance(batch, Mapping):
        yield from _arrays(list(batch.values()))
    elif isinstance(batch, list | tuple):
        for item in batch:
            yield from _arrays(item)
    elif hasattr(batch, "__dataclass_fields__"):
        yield from _arrays([getattr(batch, name) for name in batch.__dataclass_fields__])
