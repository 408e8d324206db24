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
_LEAST_PROJECTING_GAIN = 4  # it takes four passes
_FEWEST_ROWS_FOR_A_RANGE = 200
_WEAKEST_CHANNEL = 1 / 4  # of the typical weight
_SIGNED, _UNSIGNED = (
    Scale(np.float32(1 / 127), np.uint8(128)),
    Scale(np.float32(1 / 255), np.uint8(0)),
)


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
    projection: Floats | None = None
    """If set, a row's product with it says how many times `centre` is taken from that row."""
    is_proportional: bool = False
    """Whether the error is in proportion to the row for every row, and a NaN is passed on."""

    def smoothed(self, rows: Floats) -> Floats:
        """The rows as they are before any scale."""
        if self.centre is not None:
            shares = 1 if self.projection is None else (rows * self.projection).sum(1)[:, None]
            rows = rows - shares * self.centre
        return rows / self.divisor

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
        return Encoding(divisor, _SIGNED, TINY)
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


def choose_proportional(seen: Observed, matrix: Floats, *, is_rectified: bool) -> Encoding:
    """One that holds any row, however unlike the samples. A rectified row is never negative."""
    estimate = scales.NoiseEstimate(seen, matrix)
    plain, noise = _smooth_proportional(seen, estimate, _UNSIGNED if is_rectified else _SIGNED)
    centre = seen.rows.mean(0)
    weighted = centre * np.square(estimate.norms, dtype=float)
    if seen.rows_seen < _FEWEST_ROWS_FOR_A_RANGE or not weighted.any():
        return plain
    centred, centred_noise = _smooth_proportional(seen.less(centre), estimate, _SIGNED)
    if centred_noise * _LEAST_PROJECTING_GAIN >= noise:
        return plain
    projection = np.asarray(weighted / (weighted * centre).sum(), np.float32)
    return replace(centred, centre=centre, projection=projection)


def _smooth_proportional(
    seen: Observed, estimate: scales.NoiseEstimate, scale: Scale
) -> tuple[Encoding, float]:
    def encode(divisor: Floats) -> Encoding:
        # A wild value in a channel that the matrix hardly uses would set its row's scale, and
        # round the channels that count to nothing. So each channel is shrunk to what it weighs.
        weights = np.maximum(divisor * estimate.norms, TINY)
        least = np.sqrt(np.square(weights).mean()) * _WEAKEST_CHANNEL
        divisor = np.asarray(divisor * np.maximum(least / weights, 1), np.float32)
        return Encoding(divisor, scale, TINY, is_proportional=True)

    def noise(encoding: Encoding) -> float:
        return estimate(encoding.divisor, encoding.steps(seen.rows))

    tried = scales.divisors(seen.peaks, estimate.norms, _QUIET_CHANNELS)
    best = encode(scales.best_divisor(tried, lambda d: noise(encode(d)), _LEAST_SMOOTHING_GAIN))
    return best, noise(best)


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
