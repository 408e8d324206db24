"""Writing the nodes that turn the input of a matrix product into uint8."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ortkit import ops
from ortkit.ops import Trait
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8.calibration import Activation, Observed
from ortkit.rewrite.int8.checks import Checks
from ortkit.rewrite.int8.encodings import SPAN_STEPS, Encoding, Input
from ortkit.rewrite.int8.folding import Fold
from ortkit.rewrite.int8.matrices import Product
from ortkit.rewrite.int8.operators import quantise, reduce, scale_inputs
from ortkit.rewrite.int8.signals import Signals
from ortkit.rewrite.working import WorkingModel

# How many times longer a row may be than any in calibration. The key is what follows the layer.
_MOST_GROWTH = {"attention": 2, "saturation": 12}
_MOST_VALUES_DIVIDED = 2**14  # for more values in a run, a Reciprocal and a Mul beat a Div
_KEEPS_SIGNS = Trait.MOVES | Trait.POOL | Trait.AVERAGES


class Rows(NamedTuple):
    """The values that hold an encoded activation."""

    stored: str
    step: str
    zero: str
    peaks: str | None
    """What each row was divided by."""
    offsets: str | None
    """What was then taken from each item of each row."""
    shares: str | None
    """How many times the centre was taken from each row."""


class RowWriter:
    def __init__(
        self, editor: Editor, seen: Mapping[Activation, Observed], signals: Signals
    ) -> None:
        self._editor, self._seen, self._signals = editor, seen, signals
        self._checks = Checks(editor, partial(signals.describe, seen=seen))

    def describe(self, activation: Activation, fold: Fold | None) -> Input:
        return Input(
            self._seen[activation],
            is_unbounded=activation.value in self._signals.unbounded,
            is_rectified=_is_rectified(self._editor.model, activation.value),
            smooths_free=fold is not None,
            centres_free=fold is not None and fold.can_centre,
        )

    def write(
        self, readers: Sequence[Product], encoding: Encoding, base: str, smoothed: str | None
    ) -> Rows:
        """Encodes the input of `readers`, with names that belong to `base`.

        `smoothed` is that input after centring and smoothing, if a Fold has done those.
        """
        editor, activation = self._editor, readers[0].input
        add, named = editor.add, partial(editor.name, base)
        value, shares = (
            (smoothed, None) if smoothed else self._smooth(activation.value, encoding, base)
        )
        peaks = offsets = None
        if encoding.peak:
            peaks, bottom = self._peaks(activation, encoding, readers, value)
            seen = self._seen[activation]
            if seen.rows_seen / seen.runs * len(seen.low) < _MOST_VALUES_DIVIDED:
                op_type, factor = "Div", peaks
            else:
                op_type, factor = "Mul", add("Reciprocal", [peaks], named("inverse"))
            value = add(op_type, [value, factor], named("scaled"))
            if bottom:  # a whole number of steps, so that zeros stay exact
                lowest = add(op_type, [bottom, factor], named("lowest"))
                offsets = add("Floor", [lowest], named("offsets"))
                value = add("Sub", [value, offsets], named("moved"))
        step, zero = scale_inputs(editor, base, "rows", encoding.scale)
        stored = quantise(editor, value, [step, zero], named("rows"))
        return Rows(stored, step, zero, peaks, offsets, shares)

    def _smooth(self, value: str, encoding: Encoding, base: str) -> tuple[str, str | None]:
        """The centred and smoothed rows, and each one's share of the centre if they have any."""
        editor, shares = self._editor, None
        named, weight = partial(editor.name, base), partial(editor.weight, base)
        if encoding.centre is not None:
            centre = weight("centre", encoding.centre)
            if encoding.projection is not None:
                projection = weight("projection", encoding.projection[:, None])
                shares = editor.add("MatMul", [value, projection], named("shares"))
                centre = editor.add("Mul", [shares, centre], named("centres"))
            value = editor.add("Sub", [value, centre], named("centred"))
        if (encoding.divisor != 1).any():
            factor = weight("smoothing", 1 / encoding.divisor)
            value = editor.add("Mul", [value, factor], named("smoothed"))
        return value, shares

    def _peaks(
        self, activation: Activation, encoding: Encoding, readers: Sequence[Product], rows: str
    ) -> tuple[str, str | None]:
        """Each row's peak, and its least value if the encoding needs that."""
        editor, bottom = self._editor, None
        add, named = editor.add, partial(editor.name, rows)
        constant = partial(editor.weight_by_contents, activation.value, "constant")
        # Older runtimes ignore a negative axis on an empty value, so -1 is for unknown ranks only.
        last = editor.model.analysis.rank(activation.value) - 1

        def over_rows(op_type: str, value: str) -> str:
            return reduce(editor, op_type, value, [last], editor.name(value, op_type))

        peaks = over_rows("ReduceMax", rows)
        if encoding.peak == "size":  # an Abs would write a copy of the rows
            depths = add("Neg", [over_rows("ReduceMin", rows)], named("depths"))
            peaks = add("Max", [peaks, depths], named("sizes"))
        elif encoding.peak == "span":
            bottom = over_rows("ReduceMin", rows)
            span = add("Sub", [peaks, bottom], named("span"))
            peaks = add("Mul", [span, constant(np.float32(1 / SPAN_STEPS))], named("step"))
        if not encoding.is_proportional:
            if editor.model.opset < 8:  # where Max does not broadcast
                return add("Clip", [peaks], named("peak"), min=float(encoding.least_peak)), bottom
            return add("Max", [peaks, constant(encoding.least_peak)], named("peak")), bottom
        longest = self._longest(activation, encoding, readers)
        is_checked = math.isfinite(longest)
        # The runtime's maximum may pass over a NaN, and a mean does not. A sum overflows float16.
        summed = add("Mul", [rows, rows], named("squares")) if is_checked else rows
        mean = over_rows("ReduceMean", summed)
        zero = add("Mul", [mean, constant(np.float32(0))], named("zero or NaN"))
        least = add("Add", [zero, constant(encoding.least_peak)], named("floor"))
        peaks = add("Add", [peaks, least], named("peak"))
        if is_checked:
            limit = longest**2 / len(self._seen[activation].low)
            peaks = self._checks.size(peaks, activation.value, mean, limit)
        return peaks, bottom

    def _longest(
        self, activation: Activation, encoding: Encoding, readers: Sequence[Product]
    ) -> float:
        """The length of a smoothed row, beyond which its error is too large for what follows."""
        magnifiers = (self._signals.magnifier_of(each.node) or "" for each in readers)
        growth = min(_MOST_GROWTH.get(each, math.inf) for each in magnifiers)
        seen = self._seen[activation]
        rows = encoding.smoothed(np.concatenate([seen.rows, seen.extremes]))
        return growth * float(np.linalg.norm(rows, axis=1).max())


def _is_rectified(model: WorkingModel, value: str) -> bool:
    while (node := model.graph.producer(value)) and ops.has(node, _KEEPS_SIGNS):
        value = node.input[0]
    return node is not None and ops.has(node, Trait.NOT_NEGATIVE)
