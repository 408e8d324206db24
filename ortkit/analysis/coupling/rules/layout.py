"""Operators that rearrange, repeat or join values."""

from __future__ import annotations

from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import (
    OWN,
    Axes,
    Fact,
    Part,
    Region,
    Step,
    region,
)
from ortkit.analysis.coupling.intervals import ZERO, Interval, either, interval_of, point
from ortkit.analysis.coupling.sizes import MIXES_ROWS, NOT_FOLLOWED, Axis
from ortkit.shapes.formula import Dim, product, substitute

_LARGE_SIZE = 1009


def reshape(step: Step) -> Fact:
    """Every merged dim must end up whole in one axis, with the same items before and after it."""
    data, dims = step.facts[0], step.dims
    if not data.axes:
        return data
    pending: list[Dim] = [1]  # sizes that do not change, in turn with those that do
    for index, dim in enumerate(step.shape()):
        for factor in data.axes[index].factors if index in data.axes else (dim,):
            pending[-1:] = (
                [pending[-1], factor, 1] if dims.changes(factor) else [pending[-1] * factor]
            )
    axes = {}
    for index, dim in enumerate(step.result()):
        taken: list[Dim] = []
        while (rest := _fixed_quotient(step, dim, product(taken))) is None and len(pending) > 1:
            taken, pending = [*taken, *pending[:2]], pending[2:]
        if rest is None or (len(pending) > 1 and pending[0] // rest * rest != pending[0]):
            raise _scrambled(step)
        pending[0] //= rest or 1
        if taken:
            axes[index] = dims.axis(*taken, rest)
    if len(pending) > 1:
        raise _scrambled(step)
    before, after = (sorted(i for i in each if each[i].padded) for each in (data.axes, axes))
    if any(axis.padded > 1 for axis in (*data.axes.values(), *axes.values())):
        return Fact(axes, {OWN: data.at(OWN)})
    return step.fact(axes, lambda where: data.at(where, dict(zip(before, after, strict=True))))


def _fixed_quotient(step: Step, top: Dim, bottom: Dim) -> Dim | None:
    """`top / bottom`, if that is whole and does not change."""
    sizes = dict.fromkeys(step.dims.merged, _LARGE_SIZE)
    guess = substitute(top, sizes) // substitute(bottom, sizes)
    return guess if guess * bottom == top else None


def _scrambled(step: Step) -> UnprovenError:
    if not any(axis.padded for axis in step.facts[0].axes.values()):
        return UnprovenError(MIXES_ROWS)
    return UnprovenError(f"does not keep {step.dims.describe(*step.shape())} whole")


def transpose(step: Step) -> Fact:
    order = step.get("perm") or range(len(step.shape()))[::-1]
    return step.moved({old: new for new, old in enumerate(order)})


def _new_axes(step: Step, kept: Axes) -> dict[int, Axis]:
    """The merged axes of the result along which it only repeats its values."""
    return {
        index: step.dims.uniform_axis(dim)
        for index, dim in enumerate(step.result())
        if step.dims.changes(dim) and index not in kept
    }


def expand(step: Step) -> Fact:
    placement = step.from_the_right(0, len(step.result()))
    added = _new_axes(step, step.align({0: placement}))
    if any(placement[index] in added and dim != 1 for index, dim in enumerate(step.shape())):
        raise UnprovenError(NOT_FOLLOWED)
    # A size that is only checked against the data could be right once it is padded.
    for size, dim in zip(step.items(1)[::-1], step.result()[::-1], strict=False):
        if step.dims.changes(size) and size != dim:
            raise UnprovenError(f"depends on the size of {step.dims.describe(size)}")
    return step.moved(placement, added)


def tile(step: Step) -> Fact:
    data, added = step.facts[0], {}
    for index, (dim, times) in enumerate(zip(step.shape(), step.items(1).flat, strict=True)):
        if index in data.axes and times != 1:
            if times is None or step.dims.changes(times):
                raise step.refusal(data.axes[index])
            added[index] = step.dims.axis(times, *data.axes[index].factors)
        elif step.dims.changes(times):
            added[index] = step.dims.axis(*step.dims.uniform_axis(times).factors, dim)
    return step.moved(step.in_place(), added)


def filled(step: Step) -> Fact:
    value = interval_of(step.get("value")) if "value" in step.attributes else ZERO
    return step.fact(_new_axes(step, {}), lambda _: value)


def concat(step: Step) -> Fact:
    joined, slots = step.axis(0), range(len(step.inputs))
    others, last = step.in_place(but=[joined]), step.facts[-1]
    placed = dict.fromkeys(slots, others)
    # Padding stays at the end if only the last piece has any.
    if (tail := last.axes.get(joined)) and not tail.rows and len(tail.factors) == 1:
        placed[slots[-1]] = step.in_place()
    axes = step.align(placed, stretch=False)
    if tail:
        axes[joined] = step.dims.axis(step.result()[joined])

    def interval_at(where: Region) -> Interval:
        if (joined, Part.PADDING) in where:
            return last.at(where)
        if (joined, Part.DIAGONAL) in where:
            where = OWN
        return either(*(fact.at(where, others) for fact in step.facts))

    return step.fact(axes, interval_at)


def quantized_concat(step: Step) -> Fact:
    others = step.in_place(2, but=[step.axis(0, len(step.shape(2)))])
    return Fact(step.align(dict.fromkeys(range(2, len(step.inputs), 3), others), stretch=False))


def split(step: Step) -> Fact:
    return step.moved(step.in_place(but=[step.axis(0)]))


def pad(step: Step) -> Fact:
    data, rank = step.facts[0], len(step.shape())
    pads, listed = step.argument(1, "pads") or [], step.numbers(3) or range(rank)
    fill = step.facts[2].at(OWN) if step.has(2) else point(step.get("value", 0))
    axes, is_shifted = dict(data.axes), False
    for index, before, after in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        if (axis := axes.get(index % rank)) is None or before == after == 0:
            continue
        step.require_plain(axis)
        is_widened = all(isinstance(n, int) and n >= 0 for n in (before, after))
        if step.get("mode", "constant") != "constant" or not is_widened:
            raise step.refusal(axis)
        if after:  # a solo run has the operator's fill where a merged one has the pool's
            step.require(fill, 0, 0, axis)
            step.require_zero_padding(axis)
        axes[index % rank], is_shifted = step.dims.axis(axis.size + before + after), True

    def interval_at(where: Region) -> Interval:
        kept = frozenset(each for each in where if each[1] is Part.PADDING or not is_shifted)
        return either(fill, data.at(kept))

    return step.fact(axes, interval_at)


def triangle(step: Step) -> Fact:
    data, rank = step.facts[0], len(step.shape())
    last_two = {rank - 2, rank - 1}
    for axis in (data.axes[index] for index in last_two & data.axes.keys()):
        step.require_plain(axis)
    (offset,) = step.argument(1) or [0]

    def interval_at(where: Region) -> Interval:
        if isinstance(offset, int) and where >= region(Part.DIAGONAL, last_two):
            is_kept = offset <= 0 if step.get("upper", 1) else offset >= 0
            return data.at(where) if is_kept else ZERO
        is_square = data.axes.get(rank - 2) == data.axes.get(rank - 1)
        if isinstance(offset, int) and is_square and where == region(Part.PADDING, [rank - 1]):
            if step.get("upper", 1) and offset <= 1:
                return data.at(where)
            if not step.get("upper", 1) and offset <= 0:
                return ZERO
        return either(data.at(where), ZERO)

    return step.fact(data.axes, interval_at)
