"""Layers that work along known axes: normalisations, windows, recurrences and classical models."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial

from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.facts import (
    OWN,
    Axes,
    Fact,
    Outcome,
    Step,
)
from ortkit.analysis.coupling.intervals import COMPUTED, apply, point
from ortkit.shapes.rules.windows import pads_to_fit, windows_of


def _along(step: Step, mixed: Iterable[int]) -> Fact:
    """An operator that works along the `mixed` axes, and keeps the rest."""
    rank = len(step.shape())
    along = {index % rank for index in mixed}
    placed = {
        slot: {i: to for i, to in step.from_the_right(slot, rank).items() if to not in along}
        for slot in step.op.batched
    }
    return Fact(step.align(placed))


def row_by_row(step: Step) -> Fact:
    """An operator whose inputs and outputs lead with the batch."""
    slots = [slot for slot, fact in enumerate(step.facts) if fact.axes]
    is_one_row = len(step.shape()) < 2
    axes = step.align({slot: {} if is_one_row else {0: 0} for slot in slots}, stretch=False)
    return Fact(axes)


def resize(step: Step) -> Fact:
    """An axis is left as it is only if its size is, and no region is cropped from it."""
    before, after = step.shape(), step.result()
    mode = step.get("coordinate_transformation_mode", "")
    is_shifted = mode.startswith("tf_crop") or mode == "tf_half_pixel_for_nn"
    kept = {i: i for i, dim in enumerate(before) if dim == after[i] and not is_shifted}
    return Fact(step.align({0: kept}))


def windows(step: Step) -> Sequence[Outcome]:
    """A window that reaches past a request's end must find there what the operator would add."""
    data = step.facts[0]
    if step.get("channels_last") or not any(index > 1 for index in data.axes):
        return [_windowed(step, step.align({0: {0: 0}}))]
    sides = windows_of(step, step.get("kernel_shape") or step.shape(step.op.weight)[2:])
    axes, is_same = step.align({0: step.in_place(but=[1])}), pads_to_fit(step)
    for index, axis in ((index, axis) for index, axis in data.axes.items() if index > 1):
        window = sides[index - 2]
        step.require_plain(axis)
        # With a stride, SAME puts the first window where the length decides.
        if (is_same and window.stride > 1) or step.get("ceil_mode"):
            raise step.refusal(axis)
        if window.reach != 1 if is_same else window.after:
            if step.op_type not in ("Conv", "FusedConv"):
                raise step.refusal(axis)
            step.require_zero_padding(axis)
        if not is_same:
            step.dims.assume(window.reach - window.before - window.after, axis.size)
        axes[index] = step.dims.axis(step.result()[index])
    return [_windowed(step, axes)]


def _windowed(step: Step, axes: Axes) -> Fact:
    if step.op_type == "Conv":
        return step.layer(axes, step.gain(), bias=2)
    return step.layer(axes, point(1) if step.op_type in ("AveragePool", "MaxPool") else COMPUTED)


def recurrent(step: Step) -> Sequence[Outcome]:
    """Steps run forwards into the padding, unless each row has a length that stops them."""
    time, batch = (1, 0) if step.get("layout") else (0, 1)
    placed = {0: {time: time, batch: batch}, 4: {0: batch}, 5: {batch: batch}, 6: {batch: batch}}
    axes = step.align({slot: to for slot, to in placed.items() if step.has(slot)}, stretch=False)
    rows = {batch: axes[batch]} if batch in axes else {}
    state: Outcome = Fact(rows)
    if steps := axes.get(time):
        step.require_plain(steps)
        if step.has(4):
            spare = apply("Sub", step.dims.interval(steps.size), step.facts[4].at(OWN))
            step.require(spare, 0, math.inf, steps)
        elif step.get("direction", "forward") != "forward":
            raise UnprovenError(f"starts from the padded end of {step.dims.describe(steps.size)}")
        else:
            state = UnprovenError(f"ends in the padding of {step.dims.describe(steps.size)}")
    places = {time: time, batch: 0 if time else 2}
    return [Fact({places[index]: axis for index, axis in axes.items()}), state, state]


def from_axis(step: Step) -> Fact:
    return _along(step, range(step.axis(-1), len(step.shape())))


def one_axis(step: Step) -> Fact:
    return _along(step, [step.axis(-1)])


def listed_axes(step: Step) -> Fact:
    return _along(step, step.get("axes", (0, 2, 3)))


def batch_norm(step: Step) -> Fact:
    is_training = step.get("training_mode") or step.output_count > 1
    return _along(step, range(len(step.shape())) if is_training else [1])


channels = partial(_along, mixed=[1])
last_axis = partial(_along, mixed=[-1])
last_two_axes = partial(_along, mixed=[-2, -1])
