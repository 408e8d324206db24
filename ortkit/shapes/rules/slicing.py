"""Slice, whose bounds are clamped to a dim that may be symbolic."""

from __future__ import annotations

from typing import Any, NamedTuple

from ortkit.shapes.algebra import at_most, ceil_divide, maximum, minimum
from ortkit.shapes.formula import Dim
from ortkit.shapes.rules.call import Call, Dims

_BEYOND_ANY_SIZE = 2**62
_TO_THE_END = (2**31 - 1, 2**63 - 1)  # the runtime reads these so in either direction


class AxisSlice(NamedTuple):
    axis: int
    start: Dim | None
    end: Dim | None
    step: Dim | None


def cuts(call: Call) -> list[AxisSlice]:
    starts, ends = call.argument(1, "starts") or [], call.argument(2, "ends") or []
    axes = call.numbers(3, "axes") or range(len(starts))
    steps = call.argument(4) or [1] * len(starts)
    return [AxisSlice(*each) for each in zip(axes, starts, ends, steps, strict=True)]


def span(call: Call, cut: AxisSlice) -> tuple[Dim, Dim] | None:
    """The first index taken and how many are, or None if that is not known."""
    size = call.shape()[cut.axis]
    if not isinstance(cut.step, int) or cut.start is None or cut.end is None:
        return None
    if cut.step > 0:
        start = _clamped(call, cut.start, size, 0, size)
        end = size if cut.end in _TO_THE_END else _clamped(call, cut.end, size, 0, size)
    else:
        start = _clamped(call, cut.start, size, 0, size - 1)
        end = -1 if cut.end in _TO_THE_END else _clamped(call, cut.end, size, -1, size - 1)
    if start is None or end is None:
        return None
    length = end - start if cut.step > 0 else start - end
    return start, ceil_divide(length if call.is_size(length) else maximum(length, 0), abs(cut.step))


def _clamped(call: Call, index: Dim, size: Dim, low: int, high: Dim) -> Dim | None:
    if isinstance(index, int) and abs(index) >= _BEYOND_ANY_SIZE:
        return high if index > 0 else low if low < 0 or high == size else minimum(low, high)
    if call.is_size(index):
        return 0 if index == 0 and high == size else minimum(index, high)
    if index == -size and high == size:  # as in x[-n:], where n may be 0
        return 0
    if at_most(index, -1):
        counted = maximum(size + index, low)
        return counted if low < 0 or high == size else minimum(counted, high)
    return None  # it counts from the front at some sizes, and from the back at others


def sliced(call: Call) -> list[Dims]:
    shape: list[Any] = call.shape()
    for cut in cuts(call):
        taken = span(call, cut)
        shape[cut.axis] = None if taken is None else taken[1]
    return [shape]
