"""Operators that compute each item from the items at the same place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, partial

from ortkit.analysis.coupling.facts import OWN, Fact, Step
from ortkit.analysis.coupling.intervals import (
    COMPUTED,
    ZERO,
    Interval,
    apply,
    point,
)
from ortkit.shapes.protos import dtype_of


def broadcast(step: Step, op_type: str = "", slots: Sequence[int] = ()) -> Fact:
    if step.get("broadcast"):
        raise ValueError("it broadcasts as only the oldest opsets do")
    rank = len(step.result())
    placed = {slot: step.from_the_right(slot, rank) for slot in slots or _given(step)}
    # Most regions have the same operands.
    compute = cache(
        partial(apply, op_type or step.op_type, dtype=dtype_of(step.results[0].element))
    )
    return step.fact(
        step.align(placed),
        lambda where: compute(*(step.facts[slot].at(where, to) for slot, to in placed.items())),
    )


def leaky(step: Step) -> Fact:
    fact, slope = broadcast(step), Interval(1, max(1, abs(step.get("alpha", 1))))
    return step.fact(fact.axes, lambda where: apply("Mul", fact.at(where), slope))


def _given(step: Step) -> list[int]:
    return [slot for slot in range(len(step.inputs)) if step.has(slot)]


def clip(step: Step) -> Fact:
    def limit(slot: int, name: str, default: float) -> Interval:
        return step.facts[slot].at(OWN) if step.has(slot) else point(step.get(name, default))

    data, low, high = step.facts[0], limit(1, "min", -math.inf), limit(2, "max", math.inf)
    return step.fact(data.axes, lambda at: apply("Min", apply("Max", data.at(at), low), high))


def quantize(step: Step) -> Fact:
    """Scales lie along one axis, or in blocks that span every axis."""
    data, scales = step.facts[0], step.shape(1)
    if any(dim != 1 for dim in scales):
        along = step.axis(1)
        own = {0: along} if len(scales) == 1 else step.in_place(but=[along])
        placed = {0: step.in_place() if len(scales) == 1 else own, 1: own, 2: own}
        return Fact(step.align({slot: placed[slot] for slot in _given(step)}, stretch=False))
    step.align({slot: {} for slot in _given(step)[1:]})
    scale, zero = step.facts[1].at(OWN), step.facts[2].at(OWN) if step.has(2) else ZERO
    if step.op_type == "DequantizeLinear":
        return step.fact(data.axes, lambda at: apply("Mul", apply("Sub", data.at(at), zero), scale))
    return step.fact(data.axes, lambda at: zero if data.at(at).is_zero else COMPUTED)


def cast_like(step: Step) -> Fact:
    return broadcast(step, "Cast", slots=[0])


def dropout(step: Step) -> list[Fact]:
    return [step.facts[0], Fact(step.facts[0].axes)]


def identity(step: Step) -> Fact:
    return step.facts[0]
