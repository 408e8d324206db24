"""Operators that count positions, or pick values by position."""

from __future__ import annotations

import math
from functools import partial

from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import OWN, Fact, Part, Region, Step, has_padding
from ortkit.analysis.coupling.intervals import COMPUTED, ZERO, Interval, apply, derive, interval_of
from ortkit.analysis.coupling.sizes import NOT_FOLLOWED
from ortkit.memory.dtypes import Array
from ortkit.shapes.algebra import at_most
from ortkit.shapes.formula import Dim
from ortkit.shapes.rules.slicing import AxisSlice, cuts

_TO_THE_END = 2**31 - 1


def arange(step: Step) -> Fact:
    (count,) = step.result()
    if step.dims.has_rows(count):
        raise UnprovenError("numbers the rows of a batch")
    start, stride = step.facts[0].at(OWN), step.facts[2].at(OWN)
    if not step.dims.changes(count):
        if step.facts[1].is_size:
            raise UnprovenError(NOT_FOLLOWED)
        return Fact()
    indices = {
        None: derive(lambda own: Interval(0, own.high - 1), step.dims.interval(count)),
        Part.FIRST: ZERO,
        Part.DIAGONAL: Interval(0, is_position=True),
        Part.PADDING: derive(lambda own: Interval(max(own.low, 0)), step.dims.interval(count)),
    }

    def interval_at(where: Region) -> Interval:
        index = indices[dict(where).get(0)]
        if start.is_zero and stride.bounds == (1, 1):
            return index
        return apply("Add", start, apply("Mul", index, stride))

    return step.fact({0: step.dims.axis(count)}, interval_at)


def sliced(step: Step) -> Fact:
    data, dims, shape = step.facts[0], step.dims, step.shape()
    axes = dict(data.axes)
    shifted, shortened = set(), set()
    for cut in cuts(step):
        index = cut.axis % len(shape)
        axis, size = axes.get(index), shape[index]
        if axis is None and not any(map(dims.changes, cut)):
            continue
        to_the_end = cut.end == size or (isinstance(cut.end, int) and cut.end >= _TO_THE_END)
        if cut.start in (0, -size) and cut.step == 1 and to_the_end:
            continue
        if axis and (axis.rows or len(axis.factors) > 1):
            raise step.refusal(axis)
        _assume_within(step, cut, size, to_the_end)
        shifted.add(index)
        if not to_the_end:
            shortened.add(index)
        axes.pop(index, None)
        if dims.changes(length := step.result()[index]):
            axes[index] = dims.axis(length)

    def interval_at(where: Region) -> Interval:
        # Where a request's own positions were cut off, they now count as padding.
        if any((index, Part.PADDING) in where for index in shortened & data.axes.keys()):
            return COMPUTED
        kept = frozenset(each for each in where if each[1] is Part.PADDING or not moves)
        return data.at(kept, step.in_place())

    moves = any(
        cut.axis % len(shape) in shifted and (cut.start, cut.step) != (0, 1) for cut in cuts(step)
    )
    return step.fact(axes, interval_at)


def _assume_within(step: Step, cut: AxisSlice, size: Dim, to_the_end: bool) -> None:
    """A cut must run forwards from a fixed place, and stay within a request's own positions."""
    dims, (_, start, end, stride) = step.dims, cut
    if any(map(dims.has_rows, cut)):
        raise UnprovenError("depends on the size of the batch")
    is_forwards = isinstance(stride, int) and stride > 0
    is_from_the_front = start is not None and not dims.changes(start) and at_most(0, start)
    if start is None or end is None or not (is_forwards and is_from_the_front):
        raise UnprovenError(f"does not count from the start of {dims.describe(size, *cut)}")
    if to_the_end or at_most(end, -1):
        end = size if to_the_end else size + end
    dims.assume(start + 1, end)
    dims.assume(end, size)


def gather(step: Step) -> Fact:
    data, indices = step.facts[:2]
    along = step.get(step.op.axis_attribute, 0)
    along, added = along % len(step.shape()), len(step.shape(1))
    others = {i: i + (added - 1) * (i > along) for i in step.in_place(but=[along])}
    placement = {i: along + i for i in range(added)}
    if axis := data.axes.get(along):
        # A negative index would count from the end of the padding.
        chosen = step.input(1).constant
        if axis.rows or len(axis.factors) > 1 or chosen is None or chosen.min() < 0:
            raise step.refusal(axis)
        step.dims.assume(int(chosen.max()) + 1, axis.size)
    axes = {others[index]: each for index, each in data.axes.items() if index != along}
    axes |= step.align({1: placement})
    if step.op_type != "Gather":
        return Fact(axes)
    if (table := step.input(0).constant) is not None:
        look_up = partial(_rows_of, table.swapaxes(0, along))
        return step.fact(axes, lambda where: derive(look_up, indices.at(where, placement)))
    return step.fact(axes, lambda where: data.at(where, others))


def _rows_of(table: Array, index: Interval) -> Interval:
    is_inside = index.low >= 0 and math.isfinite(index.high)
    return interval_of(table[int(index.low) : int(index.high) + 1] if is_inside else table)


def gather_elements(step: Step) -> Fact:
    along = step.axis(0)
    axes = step.align({0: step.in_place(but=[along]), 1: step.in_place(1)}, stretch=False)
    data, others = step.facts[0], step.in_place(but=[along])
    return step.fact(axes, lambda where: data.at(where, others))


def scatter(step: Step) -> Fact:
    others = step.in_place(but=[step.axis(0)])
    return Fact(step.align(dict.fromkeys(range(3), others), stretch=False))


def gather_nd(step: Step) -> Fact:
    shared, (*outer, depth) = step.get("batch_dims", 0), step.shape(1)
    placement = {i: i for i in range(shared)}
    first_kept = shared + int(depth)
    placement |= {i: i - first_kept + len(outer) for i in range(first_kept, len(step.shape()))}
    axes = step.align({0: placement, 1: step.in_place(1, but=[len(outer)])}, stretch=False)
    data = step.facts[0]
    return step.fact(axes, lambda where: data.at(where if has_padding(where) else OWN, placement))


def one_hot(step: Step) -> Fact:
    added = step.axis(-1, len(step.shape()) + 1)
    return Fact(step.align({0: {i: i + (i >= added) for i in step.in_place()}}))


def extract_features(step: Step) -> Fact:
    """Columns of the data, or the label of each row from a list of them."""
    if step.facts[1].axes and step.shape(1)[1:] in ([], [1]) and len(step.shape()) == 1:
        return Fact(step.align({0: {}, 1: {0: 1}}))
    return Fact(step.align({0: step.in_place(but=[len(step.shape()) - 1]), 1: {}}))
