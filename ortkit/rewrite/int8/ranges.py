"""Choosing the range that bytes cover, for each value between convolutions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from ortkit.model.graph import attribute
from ortkit.rewrite import affine
from ortkit.rewrite.editing import sole_reader
from ortkit.rewrite.int8 import channels, scales
from ortkit.rewrite.int8.calibration import Floats, Observed
from ortkit.rewrite.int8.channels import Layout
from ortkit.rewrite.int8.fused_layers import FusedLayer
from ortkit.rewrite.int8.scales import Scale
from ortkit.rewrite.working import WorkingModel

# The fewer rows calibration saw, the further new values go beyond their range.
_HEADROOM_OF_A_ROW, _FOR_FEW_ROWS = 25, 0.5
# In a small map the channels stand for whole objects, which the samples may not have shown.
_FEW_POSITIONS, _FOR_OBJECTS = 64, 2.5
_SIGNAL_HEADROOM = 0.5  # of a raw signal's peak, on each side that it uses
_AFTER_PIXELS, _AFTER_OTHERS = 0.1, 0.3  # the least headroom of a first layer's output
_QUIET_CHANNELS, _LEAST_DIVISOR, _EVEN_ENOUGH = 0.5, 1e-2, 0.75


class Ranges:
    """A value has one scale. Most are first divided by a number for each channel: see `Layout`.

    Args:
        raw: The signals that no layer has yet worked on, such as an image's pixels.
    """

    def __init__(
        self,
        model: WorkingModel,
        steps: Sequence[FusedLayer],
        seen: Mapping[str, Observed],
        raw: Collection[str],
    ) -> None:
        self._model, self._steps, self._seen, self._raw = model, steps, seen, raw
        self._made_by = {step.output: step for step in steps}
        self._groups = _sharing_channels(steps)
        self._group_divisor, self._pixels = cache(self._choose_divisor), cache(self._find_pixels)
        self.scale = cache(self._choose_scale)

    def readers(self, value: str) -> Iterator[FusedLayer]:
        """The steps that read a value, and those that read it after a pooling."""
        for step in (each for each in self._steps if value in each.inputs):
            yield step
            if step.node.op_type == "MaxPool":
                yield from self.readers(step.output)

    def may_widen(self, value: str) -> bool:
        """Whether the steps that read a value can take it with more channels."""
        nodes = [step.node for step in self.readers(value)]
        return all(n.op_type != "Add" and attribute(n, "group", 1) == 1 for n in nodes)

    def divisor(self, value: str) -> Floats:
        return self._group_divisor(self._groups[value])

    def _choose_divisor(self, group: frozenset[str]) -> Floats:
        """Evens out the channels' ranges. One that was quiet may not stay so, and is not raised."""
        each = [np.maximum(high, -low) for low, high in map(self.bounds, sorted(group))]
        peaks = np.max([some / max(some.max(), scales.TINY) for some in each], axis=0)
        peaks = np.maximum(peaks, max(np.quantile(peaks, _QUIET_CHANNELS), _LEAST_DIVISOR))
        has_ceiling = any(step.ceiling < math.inf and step.output in group for step in self._steps)
        return np.where(has_ceiling or peaks.min() > _EVEN_ENOUGH, 1, peaks).astype(np.float32)

    def bounds(self, value: str) -> tuple[Floats, Floats]:
        """The values that matter, by channel.

        Where only Relu(value + other) is used, all values below -max(other) give the same result.
        """
        low, high = self._seen[value].low, self._seen[value].high
        step, add = self._made_by.get(value), sole_reader(self._model, value, "Add")
        if step and self._pixels(step.inputs[0]):  # the samples may have no patch of a pure colour
            kernel, bias = affine.folded(self._model, step.node)
            given = self._seen[step.inputs[0]]
            ends = kernel.reshape(*kernel.shape[:2], -1).sum(2) * [[given.low], [given.high]]
            high = np.maximum(high, bias + ends.max(0).sum(1))
            low = np.minimum(low, bias + ends.min(0).sum(1)) if low.min() < 0 else low
        if add and sole_reader(self._model, add.output[0], "Relu"):
            other = self._seen.get(add.input[add.input[0] == value])
            if other and other.high.shape == low.shape:
                low = np.maximum(low, -other.high)
        return low, high

    def _choose_scale(self, value: str) -> Scale:
        made_by = self._made_by.get(value)
        if made_by and made_by.node.op_type == "MaxPool":
            return self.scale(made_by.inputs[0])
        lows, highs = (each / self.divisor(value) for each in self.bounds(value))
        low, high = float(lows.min()), float(highs.max())
        if value in self._raw:
            more = max(high, -low) * _SIGNAL_HEADROOM
            return Scale.spanning(low - more * (low < 0), high + more * (high > 0))
        unseen = min(_FOR_FEW_ROWS, _HEADROOM_OF_A_ROW / math.sqrt(self._seen[value].rows_seen))
        if len(self._groups[value]) == 1:  # no sum carries its rounding on to later layers
            unseen *= 5
        if 1 < self._seen[value].rows_seen / self._seen[value].items < _FEW_POSITIONS:
            unseen *= _FOR_OBJECTS
        if made_by and made_by.inputs[0] in self._raw:
            unseen = max(
                unseen, _AFTER_PIXELS if self._pixels(made_by.inputs[0]) else _AFTER_OTHERS
            )
        ceiling = made_by.ceiling if made_by else math.inf
        return Scale.spanning(low * (1 + unseen), min(high * (1 + unseen), ceiling))

    def _find_pixels(self, value: str) -> Layout | None:
        is_alone = value in self._raw and self._groups[value] == {value}
        return channels.of_pixels(self._seen[value]) if is_alone and self.may_widen(value) else None

    def layout(self, value: str) -> Layout:
        return self._pixels(value) or Layout.divided(self.scale(value), self.divisor(value))

    def open_ends(self, value: str) -> tuple[bool, bool]:
        """Whether a byte of 0, and one of 255, mean clipping, and not a bound in the model."""
        (step, zero), seen = self.scale(value), self._seen[value]
        low, high = (end / self.divisor(value) / step + zero for end in (seen.low, seen.high))
        ceiling = self._made_by[value].ceiling if value in self._made_by else math.inf
        return bool(zero and low.min() > 1), bool(
            high.max() < 254.5 and ceiling / float(step) > 255.5
        )


def _sharing_channels(steps: Sequence[FusedLayer]) -> dict[str, frozenset[str]]:
    """For each value, those that must have its divisor, because an Add or a pooling joins them."""
    groups = {each.value: frozenset([each.value]) for step in steps for each in step.activations}
    for step in steps:
        if step.node.op_type != "Conv":
            joined = groups[step.output].union(*(groups[name] for name in step.inputs))
            groups.update(dict.fromkeys(joined, joined))
    return groups
