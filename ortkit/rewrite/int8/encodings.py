"""Choosing how the input of a matrix product becomes uint8. This module knows arrays only."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ortkit.rewrite.int8 import scales
from ortkit.rewrite.int8.calibration import Floats, Observed
from ortkit.rewrite.int8.scales import TINY, Scale

_HEADROOM = 1.2  # for values beyond those that calibration saw
_QUIET_CHANNELS = 0.9
# Smoothing, centring and per-row scales each take a pass over the activation, so they must
# divide the noise by this much.
_LEAST_SMOOTHING_GAIN, _LEAST_CENTRING_GAIN, _LEAST_PER_ROW_GAIN = 2, 2, 3
_FEWEST_ROWS_FOR_A_RANGE = 200


@dataclass(frozen=True)
class Encoding:
    """Less `centre`, an activation is divided by `divisor`, by its row's peak, then by `scale`."""

    divisor: Floats
    scale: Scale
    least_peak: np.float32 | None = None
    """None where rows have no scale of their own."""
    is_one_sided: bool = False
    """Whether a row's peak is its largest value, and not its largest size."""
    centre: Floats | None = None

    def steps(self, rows: Floats) -> Floats | np.float32:
        if self.least_peak is None:
            return self.scale.step
        smoothed = (rows if self.is_one_sided else np.abs(rows)) / self.divisor
        return np.asarray(np.maximum(smoothed.max(1), self.least_peak) * self.scale.step)


def _fixed(seen: Observed, divisor: Floats) -> Encoding:
    low, high = (seen.low / divisor).min(), (seen.high / divisor).max()
    return Encoding(divisor, Scale.spanning(low * _HEADROOM, high * _HEADROOM))


def _per_row(seen: Observed, divisor: Floats) -> Encoding:
    """Activations such as GELU's have a floor, and need few of the 256 values below zero."""
    depth = -float((seen.low / divisor).min(initial=0)) * _HEADROOM
    usual = float(np.median((seen.rows / divisor).max(1)))
    if depth >= usual / 2 or seen.rows_seen < _FEWEST_ROWS_FOR_A_RANGE:
        return Encoding(divisor, Scale(np.float32(1 / 127), np.uint8(128)), TINY)
    zero = math.ceil(255 * depth / (depth + usual))
    least_peak = max(np.float32(depth * (255 - zero) / max(zero, 1)), TINY)
    scale = Scale(np.float32(1 / (255 - zero)), np.uint8(zero))
    return Encoding(divisor, scale, least_peak, is_one_sided=True)


def choose_encoding(seen: Observed, matrix: Floats, *, by_row: bool) -> Encoding:
    """The cheapest that is not much noisier than the others, for a product with `matrix`."""
    estimate = scales.NoiseEstimate(seen, matrix)
    encoding, noise = _choose_scales(seen, estimate, by_row)
    if seen.rows_seen < _FEWEST_ROWS_FOR_A_RANGE:
        return encoding
    centre = seen.rows.mean(0)
    centred, centred_noise = _choose_scales(seen.less(centre), estimate, by_row)
    is_better = centred_noise * _LEAST_CENTRING_GAIN < noise
    return replace(centred, centre=centre) if is_better else encoding


def _choose_scales(
    seen: Observed, estimate: scales.NoiseEstimate, by_row: bool
) -> tuple[Encoding, float]:
    def noise(encoding: Encoding) -> float:
        return estimate(encoding.divisor, encoding.steps(seen.rows))

    def smoothed(encode: Callable[[Floats], Encoding]) -> Encoding:
        tried = scales.divisors(seen.peaks, estimate.norms, _QUIET_CHANNELS)
        return encode(scales.best_divisor(tried, lambda d: noise(encode(d)), _LEAST_SMOOTHING_GAIN))

    fixed, per_row = (smoothed(partial(form, seen)) for form in (_fixed, _per_row))
    is_range_known = seen.rows_seen >= _FEWEST_ROWS_FOR_A_RANGE
    is_fixed_enough = is_range_known and noise(fixed) <= noise(per_row) * _LEAST_PER_ROW_GAIN
    return (chosen := fixed if is_fixed_enough and not by_row else per_row), noise(chosen)
