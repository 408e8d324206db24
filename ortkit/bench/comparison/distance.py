"""How far apart two values are, whatever their kind: tensors, text, sequences or maps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortkit._text import format_shape
from ortkit.bench.outputs import differing

_Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Distance:
    """Values that are not the same and have no `max_error` differ in a way that no number tells."""

    same: bool
    max_error: float | None = None
    cosine: float | None = None
    note: str = ""


class _Unlike(Exception):
    """The values cannot be laid side by side. The message says why."""


def distance(a: Any, b: Any) -> Distance:
    try:
        pairs = list(_leaves(a, b))
    except _Unlike as reason:
        return Distance(False, note=str(reason))
    if not any(first.size for first, _ in pairs):
        return Distance(True, note="empty")
    first, second = (
        np.concatenate([leaf.ravel() for leaf in side]) for side in zip(*pairs, strict=True)
    )
    if _is_text(first):
        return Distance(not (note := _count_unequal(first, second)), note=note)
    return _between_numbers(first, second)


def _leaves(a: Any, b: Any) -> Iterator[tuple[_Array, _Array]]:
    if _kind(a) != _kind(b):
        raise _Unlike(f"A gives {_kind(a)} and B {_kind(b)}")
    if isinstance(a, Mapping):
        if a.keys() != b.keys():
            raise _Unlike("the maps have different keys")
        for key in a:
            yield from _leaves(a[key], b[key])
    elif isinstance(a, list):
        if len(a) != len(b):
            raise _Unlike(f"A's sequence has {len(a):,} items and B's {len(b):,}")
        for pair in zip(a, b, strict=True):
            yield from _leaves(*pair)
    elif a is not None:
        a, b = (np.asarray(each, np.float32 if type(each) is float else None) for each in (a, b))
        if a.shape != b.shape:
            raise _Unlike(f"A's shape is {format_shape(a.shape)} and B's {format_shape(b.shape)}")
        yield a, b


def _kind(value: Any) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, Mapping | list):
        return "a map" if isinstance(value, Mapping) else "a sequence"
    return "text" if _is_text(np.asarray(value)) else "numbers"


def _is_text(array: _Array) -> bool:
    return array.dtype.kind in "OUS"


def _is_float(array: _Array) -> bool:
    return "float" in array.dtype.name  # by name, to take in bfloat16 and its like


def _between_numbers(a: _Array, b: _Array) -> Distance:
    notes = [] if a.dtype == b.dtype else [f"A gives {a.dtype} and B {b.dtype}"]
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(wide_a) & np.isfinite(wide_b)
    cosine = _cosine(wide_a[finite], wide_b[finite])
    if odd := _count_unlike_non_finite(wide_a[~finite], wide_b[~finite]):
        notes.append(f"NaN or infinity on one side at {odd:,} of {a.size:,} values")
        return Distance(False, None, cosine, "; ".join(notes))
    if not finite.all():
        notes.append(f"NaN or infinity on both sides at {(~finite).sum():,} of {a.size:,} values")
    if not finite.any():
        return Distance(True, note="; ".join(notes))  # an error of 0 would claim a measurement
    if _is_float(a) or _is_float(b):
        error = float(np.abs(wide_a[finite] - wide_b[finite]).max())
        same = not error if a.dtype != b.dtype else not differing({"": a}, {"": b})
    else:
        error = _largest_whole_error(a, b)
        same = not error
        notes.append(_count_unequal(a, b))
    return Distance(same, error, cosine, "; ".join(filter(None, notes)))


def _count_unlike_non_finite(a: _Array, b: _Array) -> int:
    return int(((a != b) & ~(np.isnan(a) & np.isnan(b))).sum())


def _largest_whole_error(a: _Array, b: _Array) -> float:
    """In Python's integers, since a float64 cannot tell large ones apart."""
    unequal = a != b
    pairs = zip(a[unequal].tolist(), b[unequal].tolist(), strict=True)
    return float(max((abs(first - second) for first, second in pairs), default=0))


def _count_unequal(a: _Array, b: _Array) -> str:
    count = int((a != b).sum())
    return f"{count:,} of {a.size:,} values differ" if count else ""


def _cosine(a: _Array, b: _Array) -> float | None:
    """Zeros have no direction: there is no cosine between them, and 0 against anything else."""
    scales = [float(np.abs(each).max(initial=0)) for each in (a, b)]
    if not all(scales):
        return 0.0 if any(scales) else None
    a, b = a / scales[0], b / scales[1]  # or squares could overflow
    # Not np.dot, whose BLAS threads would go on spinning into the timings.
    return float(np.clip((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()), -1, 1))
