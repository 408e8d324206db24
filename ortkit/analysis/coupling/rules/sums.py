"""Operators that combine the values along an axis: products of matrices, reductions and softmax."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import chain

from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import (
    OWN,
    Axes,
    Fact,
    Part,
    Placement,
    Region,
    Step,
    has_padding,
    paddings,
    region,
)
from ortkit.analysis.coupling.intervals import COMPUTED, NAN, ZERO, Interval, apply, either, point
from ortkit.shapes.rules.layout import einsum_labels

_SOFTMAX_OF_ONE_AXIS_SINCE = 13


def _sum_of_products(step: Step, placed: Mapping[int, Placement], rank: int) -> Fact:
    """Axes that are placed at `rank` or beyond are summed over, so their padding must add 0."""
    axes = step.align(placed)
    summed = _without_rows(step, {index: axis for index, axis in axes.items() if index >= rank})

    def factors(where: Region) -> list[Interval]:
        return [step.facts[slot].at(where, placement) for slot, placement in placed.items()]

    for where in paddings(summed):
        term = reduce(partial(apply, "Mul"), factors(where))
        step.require(term, 0, 0, summed[min(dict(where))])

    gain = step.gain() if step.op_type in ("MatMul", "Gemm") else COMPUTED
    is_mean = step.magnitudes is not None and step.magnitudes.is_weighted_mean(step.node)

    def interval_at(where: Region) -> Interval:
        terms = [factors(where | more) for more in (OWN, *paddings(summed))]
        is_zero = [any(factor.is_zero for factor in term) for term in terms]
        if is_mean:
            sizes = [either(*side) for side in zip(*terms, strict=True)]
        elif gain is not COMPUTED:
            sizes = [terms[0][0], gain]
        elif has_padding(where) and not all(is_zero[1:]):
            sizes = [*terms[0], COMPUTED]  # the number of terms is not the request's own
        else:
            power = 2 if step.op_type == "ReduceSumSquare" else 1
            sizes = terms[0] * power + _counts(step, placed, rank)
        total = step.product(*sizes, point(step.get("alpha", 1)))
        return ZERO if all(is_zero) and not total.has_nan else total

    return step.fact({index: axis for index, axis in axes.items() if index < rank}, interval_at)


def _counts(step: Step, placed: Mapping[int, Placement], rank: int) -> list[Interval]:
    """The sizes of the axes that are summed over."""
    sizes = {
        to: step.shape(slot)[index]
        for slot, placement in placed.items()
        for index, to in placement.items()
        if to >= rank and step.shape(slot)[index] != 1
    }
    return [step.dims.interval(size) for size in sizes.values()]


def _without_rows(step: Step, axes: Axes) -> Axes:
    for axis in axes.values():
        if axis.rows:
            raise step.refusal(axis)
    return axes


def _matrices(step: Step) -> dict[int, Placement]:
    rank, right = len(step.result()), step.op.weight
    ranks = len(step.shape(0)), len(step.shape(right))
    stacked = rank - sum(own > 1 for own in ranks)
    placed: dict[int, Placement] = {}
    for slot, own, last, flag in (
        (0, ranks[0], [stacked, rank], "transA"),
        (right, ranks[1], [rank, rank - 1], "transB"),
    ):
        last = [rank] if own == 1 else last[::-1] if step.get(flag) else last
        placed[slot] = dict(enumerate([*range(stacked - own + len(last), stacked), *last]))
    return placed


def matmul(step: Step) -> Fact:
    if step.get("transBatchA") or step.get("transBatchB"):
        raise ValueError("it moves the stacked axes")
    return _sum_of_products(step, _matrices(step), len(step.result()))


def gemm(step: Step) -> Fact:
    fact = matmul(step)
    placed = {**_matrices(step), **({2: step.from_the_right(2, 2)} if step.has(2) else {})}

    def interval_at(where: Region) -> Interval:
        total = fact.at(where, {0: 0, 1: 1})
        if step.has(2):
            bias = apply("Mul", step.facts[2].at(where, placed[2]), point(step.get("beta", 1)))
            total = apply("Add", total, bias)
        return total if step.op_type == "Gemm" else step.product(total, COMPUTED)

    axes = {index: axis for index, axis in step.align(placed).items() if index < 2}
    return step.fact(axes, interval_at)


def quantized_matmul(step: Step) -> Fact:
    """Along a summed axis, the padding of the left side must be its zero point."""
    placed, rank = _matrices(step), len(step.result())
    axes = step.align(placed)
    if summed := axes.pop(rank, None):
        zero = step.facts[step.op.zero_point].at(OWN) if step.has(step.op.zero_point) else ZERO
        padding = step.facts[0].at(region(Part.PADDING, [rank]), placed[0])
        step.require(apply("Sub", padding, zero), 0, 0, summed)
    return Fact(axes)


def einsum(step: Step) -> Fact:
    terms, result = einsum_labels(step)
    order = list(dict.fromkeys(chain(result, *terms)))
    placed: dict[int, Placement] = {
        slot: {i: order.index(label) for i, label in enumerate(term) if term.count(label) == 1}
        for slot, term in enumerate(terms)
    }
    if any(len(placed[slot]) < len(term) for slot, term in enumerate(terms)):
        raise UnprovenError("takes a diagonal")
    return _sum_of_products(step, placed, len(result))


def _reduced_axes(step: Step) -> Sequence[int]:
    rank = len(step.shape())
    if step.op_type.startswith("Arg"):
        return [step.axis(0)]
    if step.op_type.startswith("Global"):
        return range(2, rank)
    listed = step.numbers(1, "axes") or (() if step.get("noop_with_empty_axes") else range(rank))
    return [index % rank for index in listed]


def _kept_axes(step: Step, along: Sequence[int]) -> Placement:
    kept = step.in_place(but=along)
    return kept if step.get("keepdims", 1) else {old: new for new, old in enumerate(kept)}


def summation(step: Step) -> Fact:
    data, rank, along = step.facts[0], len(step.shape()), _reduced_axes(step)
    kept = _kept_axes(step, along)
    fact = _sum_of_products(step, {0: {i: kept.get(i, rank + i) for i in range(rank)}}, rank)
    if step.op_type == "ReduceSum" and len(along) == 1 and along[0] in data.axes:
        # The sum of a mask is a length, which a later node may need to know.
        own = apply("Mul", data.at(OWN), step.dims.interval(data.axes[along[0]].size))
        return Fact(fact.axes, {**fact.intervals, OWN: own})
    return fact


def reduction(step: Step) -> Fact:
    data, op, along = step.facts[0], step.op_type, _reduced_axes(step)
    kept = _kept_axes(step, along)
    reduced = _without_rows(step, {i: axis for i, axis in data.axes.items() if i in along})
    if op in ("ReduceProd", "ReduceLogSum"):
        neutral = float(op == "ReduceProd")
        for where in paddings(reduced):
            step.require(data.at(where), neutral, neutral, reduced[min(dict(where))])
    elif reduced and ("Max" in op or "Min" in op or op == "ReduceLogSumExp"):
        _require_never_picked(step, reduced)
    elif reduced:
        raise UnprovenError(f"depends on the size of {step.dims.describe(*step.shape())}")
    axes = {kept[index]: axis for index, axis in data.axes.items() if index in kept}
    if op in ("ReduceMax", "ReduceMin", "ReduceMean") and not reduced:
        return step.fact(axes, lambda where: data.at(where, kept))
    return Fact(axes)


def _require_never_picked(step: Step, along: Axes) -> None:
    data = step.facts[0]

    def score_at(where: Region) -> Interval:
        return apply("Neg", data.at(where)) if "Min" in step.op_type else data.at(where)

    is_lowest = all(score_at(where).high <= score_at(OWN).low for where in paddings(along))
    if is_lowest and step.op_type in ("ReduceMax", "ReduceMin", "GlobalMaxPool"):
        return
    (index, axis), *more = along.items()
    if more or (step.op_type.startswith("Arg") and len(axis.factors) > 1):
        raise step.refusal(axis)
    step.require_masked(data.axes, index, score_at)


def softmax(step: Step) -> Fact:
    data, is_old = step.facts[0], step.opset < _SOFTMAX_OF_ONE_AXIS_SINCE
    first = step.axis(1 if is_old else -1)
    along = {i: axis for i, axis in data.axes.items() if i == first or (is_old and i > first)}
    if _without_rows(step, along):
        _require_never_picked(step, along)
    if step.op_type == "LogSoftmax":
        return Fact(data.axes)
    hidden = region(Part.PADDING, along)

    def interval_at(where: Region) -> Interval:
        if along and where == hidden:
            return ZERO
        line = data.at(frozenset(each for each in where if each[0] not in along))
        return NAN if line.has_nan or line.high == -math.inf else Interval(0, 1)

    return step.fact(data.axes, interval_at)


def running_sum(step: Step) -> Fact:
    data, index = step.facts[0], (step.numbers(1) or [])[0] % len(step.shape())
    if axis := data.axes.get(index):
        step.require_plain(axis)
        if step.get("reverse"):
            step.require(data.at(region(Part.PADDING, [index])), 0, 0, axis)
    fact = step.layer(data.axes, step.dims.interval(step.shape()[index]))
    if axis is None or all(data.at(where).is_zero for where in paddings(data.axes)):
        return fact
    # A sum that ends in the padding has more terms than the request has positions.
    return Fact(
        fact.axes,
        {where: interval for where, interval in fact.intervals.items() if not has_padding(where)},
    )
