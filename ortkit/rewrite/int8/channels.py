"""How the channels of a convolution's input or output are held in bytes. Arrays only."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortkit.rewrite.int8.calibration import Floats, Observed
from ortkit.rewrite.int8.scales import Scale

_FAST_WIDTH = 4  # the runtime's fast kernel takes only a multiple of so many channels
_FEWEST_SHADES, _SHARE_ON_LEVELS, _OFF_LEVEL = 64, 0.9, 0.05


class Layout(NamedTuple):
    """The bytes hold `value[picks] * gain + shift`, rounded to `scale`."""

    scale: Scale
    picks: NDArray[np.int64]
    gain: Floats
    shift: Floats
    back: Floats | None = None
    """If channels were added, the matrix that takes them back to those of the value."""

    @classmethod
    def divided(cls, scale: Scale, divisor: Floats) -> Layout:
        picks = np.arange(len(divisor), dtype=np.int64)
        return cls(scale, picks, np.reciprocal(divisor), np.zeros_like(divisor))

    def held(self, rows: Floats) -> Floats:
        return rows[:, self.picks] * self.gain + self.shift

    def rounded(self, held: Floats) -> Floats:
        step, zero = self.scale
        return np.asarray(np.rint(held / step).clip(-int(zero), 255 - int(zero)) * step)

    def restored(self, held: Floats) -> Floats:
        return held / self.gain if self.back is None else held @ self.back

    def doubled(self) -> Layout:
        """Two copies of each channel, half a step apart. Their mean has one more bit."""
        count = len(self.picks)
        shift = np.repeat(np.array([1, -1], np.float32) * self.scale.step / 4, count)
        back = np.tile(np.diag(np.reciprocal(self.gain + self.gain)), (2, 1))
        return Layout(self.scale, np.tile(self.picks, 2), np.tile(self.gain, 2), shift, back)


def of_pixels(seen: Observed) -> Layout | None:
    """If the value was made from a picture of 8 bits, the layout that has those very bytes.

    Each colour then needs a zero of its own, but a convolution pads them all with one. So a
    constant channel is added, which is 0 in the padding, and its weights make up the differences.
    """
    count, steps = len(seen.low), (seen.high - seen.low) / 255
    if count >= _FAST_WIDTH or not steps.all():
        return None
    levels = np.unique((seen.rows - seen.low) / steps)
    on_levels = np.abs(levels - np.rint(levels)) < _OFF_LEVEL
    if len(levels) < _FEWEST_SHADES or on_levels.mean() < _SHARE_ON_LEVELS:
        return None
    zero = round(float(np.clip(-(seen.low / steps).mean(), 0, 255)))
    offsets = seen.low / steps + zero
    # This size keeps the constant's weights about as large as the others.
    constant = math.copysign(min(math.ceil(np.abs(offsets).sum()) + 1, 127), 127 - zero)
    gain, shift = np.zeros((2, _FAST_WIDTH), np.float32)
    gain[:count], shift[:count], shift[-1] = 1 / steps, -offsets, constant
    back = np.zeros((_FAST_WIDTH, count), np.float32)
    back[:count], back[-1] = np.diag(steps), offsets * steps / constant
    picks = np.arange(_FAST_WIDTH, dtype=np.int64) % count
    return Layout(Scale(np.float32(1), np.uint8(zero)), picks, gain, shift, back)
