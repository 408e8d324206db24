"""Measures of the difference between two outputs. None of them has a threshold."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ortkit._util.text import format_shape
from ortkit.memory.dtypes import Array


class NotComparable(Exception):
    """Two values differ in kind or shape. The message says how, calling them A and B."""


def flatten_pair(a: Any, b: Any) -> tuple[Array, Array]:
    """Two tensors, sequences or maps as flat arrays of the same length."""
    pairs = list(_leaves(a, b)) or [(np.empty(0), np.empty(0))]
    if len(pairs) == 1:
        return pairs[0]
    first, second = (np.concatenate(side) for side in zip(*pairs, strict=True))
    return first, second


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OUS"


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name  # by name, to take in bfloat16 and its like


def finite_parts(a: Array, b: Array) -> tuple[Array, Array, int]:
    """Both as float64 where both are finite, and at how many of the other positions they differ."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    finite = np.isfinite(a) & np.isfinite(b)
    if finite.all():
        return a, b, 0
    alike = finite | (a == b) | (np.isnan(a) & np.isnan(b))
    return a[finite], b[finite], int((~alike).sum())


def largest(array: Array) -> float:
    return float(np.abs(array).max(initial=0))


def errors(a: Array, b: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(np.abs(a - b))


def largest_integer_error(a: Array, b: Array) -> float:
    """Uses Python's integers, since a float64 cannot tell large ones apart."""
    unequal = a != b
    pairs = zip(a[unequal].tolist(), b[unequal].tolist(), strict=True)
    return float(max((abs(first - second) for first, second in pairs), default=0))


def cosine(a: Array, b: Array) -> float | None:
    """Zeros have no direction: there is no cosine between them, and 0 against anything else."""
    scales = largest(a), largest(b)
    if not all(scales):
        return 0.0 if any(scales) else None
    a, b = a / scales[0], b / scales[1]  # or squares could overflow
    # Not np.dot, whose BLAS threads would go on spinning into the timings.
    return float(np.clip((a * b).sum() / np.sqrt((a * a).sum() * (b * b).sum()), -1, 1))


def relative_error(a: Any, b: Any) -> float:
    """The squared distance of two outputs over their squared sizes: 0 if equal, and 2 at most."""
    try:
        a, b = flatten_pair(a, b)
    except NotComparable:
        return 2
    if not is_float(a):
        return float(np.mean(a != b)) if a.size else 0
    a, b, unlike = finite_parts(a, b)
    return 2 if unlike else float(np.square(a - b).sum() / (np.square([a, b]).sum() or 1))


def _leaves(a: Any, b: Any) -> Iterator[tuple[Array, Array]]:
    if _kind(a) != _kind(b):
        raise NotComparable(f"A gives {_kind(a)} and B {_kind(b)}")
    if isinstance(a, Mapping):
        if a.keys() != b.keys():
            raise NotComparable("the maps have different keys")
        for key in a:
            yield from _leaves(a[key], b[key])
    elif isinstance(a, list):
        if len(a) != len(b):
            raise NotComparable(f"A's sequence has {len(a):,} items and B's {len(b):,}")
        for pair in zip(a, b, strict=True):
            yield from _leaves(*pair)
    elif a is not None:
        a, b = (np.asarray(each, np.float32 if type(each) is float else None) for each in (a, b))
        if a.shape != b.shape:
            shapes = format_shape(a.shape), format_shape(b.shape)
            raise NotComparable("A's shape is {} and B's {}".format(*shapes))
        yield a.ravel(), b.ravel()


def _kind(value: Any) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, Mapping | list):
        return "a map" if isinstance(value, Mapping) else "a sequence"
    return "text" if is_text(np.asarray(value)) else "numbers"
