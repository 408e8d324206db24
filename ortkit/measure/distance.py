"""How far apart two values are, as `compare` reports it: tensors, text, sequences or maps."""

from dataclasses import dataclass
from typing import Any

from ortkit.accuracy import metrics
from ortkit.accuracy.tolerance import ROUNDING, Tolerance, difference
from ortkit.memory.dtypes import Array


@dataclass(frozen=True)
class Distance:
    """Values that are not the same and have no `max_error` differ in a way that no number tells."""

    same: bool
    max_error: float | None = None
    cosine: float | None = None
    note: str = ""
    largest: float = 0
    """The largest size among the first value's numbers."""


def distance(a: Any, b: Any, tolerance: Tolerance = ROUNDING) -> Distance:
    try:
        a, b = metrics.flatten_pair(a, b)
    except metrics.NotComparable as reason:
        return Distance(False, note=str(reason))
    if not a.size:
        return Distance(True, note="empty")
    if metrics.is_text(a):
        return Distance(not (note := _count_unequal(a, b)), note=note)
    notes = [] if a.dtype == b.dtype else [f"A gives {a.dtype} and B {b.dtype}"]
    finite_a, finite_b, unlike = metrics.finite_parts(a, b)
    cosine = metrics.cosine(finite_a, finite_b)
    if unlike:
        notes.append(f"NaN or infinity on one side at {unlike:,} of {a.size:,} values")
        return Distance(False, None, cosine, "; ".join(notes))
    if not_finite := a.size - finite_a.size:
        notes.append(f"NaN or infinity on both sides at {not_finite:,} of {a.size:,} values")
    if not finite_a.size:
        return Distance(True, note="; ".join(notes))  # an error of 0 would claim a measurement
    if metrics.is_float(a) or metrics.is_float(b):
        error = metrics.largest(metrics.errors(finite_a, finite_b))
    else:
        error = metrics.largest_integer_error(a, b)
        notes.append(_count_unequal(a, b))
    same = not error or not difference(a, b, tolerance)
    return Distance(same, error, cosine, "; ".join(filter(None, notes)), metrics.largest(finite_a))


def _count_unequal(a: Array, b: Array) -> str:
    count = int((a != b).sum())
    return f"{count:,} of {a.size:,} values differ" if count else ""
