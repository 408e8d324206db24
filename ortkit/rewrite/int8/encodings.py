"""Choosing how the input of a matrix product becomes uint8. This module knows arrays only."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from ortkit.rewrite.int8 import scales
from ortkit.rewrite.int8.calibration import Floats, Observed
from ortkit.rewrite.int8.scales import TINY, Scale

SPAN_STEPS = 254  # one is spare, so that zero can fall on a step

_HEADROOM = 1.2  # for values beyond those that calibration saw
_FEWEST_ROWS_FOR_A_RANGE = 200
_FLOAT_NOISE = 2.0**-48  # that of float32 itself, so that no noise is 0
_WEAKEST_CHANNEL = 1 / 4  # of the typical weight
# A channel that was quiet in calibration may not be later, so smoothing raises each channel's peak
# to a quantile of all the peaks. The cautious one is for fixed scales and for unbounded inputs.
_CAUTIOUS_QUANTILE, _TRUSTING_QUANTILE = 0.9, 0.5
_STRENGTHS = {"fixed": (0.5, 0.7, 0.85, 1.0), "by row": (0.3, 0.5, 0.75)}
# A pass over one value takes as long as int8 saves on this many multiplications.
_PASS_IN_MULTIPLICATIONS = 16
_NARROWEST = 256  # a narrower matrix saves so little time that accuracy matters more
_MOST_EXTRA_NOISE = 100  # no speed is worth so many times the least noise that is possible
_PASSES_FOR_A_PEAK = {None: 0, "top": 2, "size": 3, "span": 4}


@dataclass(frozen=True)
class Encoding:
    """Less `centre`, an activation is divided by `divisor`, by its row's peak, then by `scale`."""

    divisor: Floats
    scale: Scale
    peak: Literal["size", "top", "span"] | None = None
    """A row's largest size, its largest value, or a step of the span between its two ends.

    With "span", each row is also moved so that its least value is 0. None is a fixed scale.
    """
    least_peak: np.float32 = TINY
    centre: Floats | None = None
    projection: Floats | None = None
    """If set, a row's product with it says how many times `centre` is taken from that row."""
    is_proportional: bool = False
    """Whether the error is in proportion to the row for every row, and a NaN is passed on."""

    def can_fold(self, *, can_centre: bool) -> bool:
        """Whether earlier weights can do its centring and smoothing."""
        return self.projection is None and (can_centre or self.centre is None)

    def smoothed(self, rows: Floats) -> Floats:
        """The rows as they are before any scale."""
        if self.centre is not None:
            shares = 1 if self.projection is None else (rows * self.projection).sum(1)[:, None]
            rows = rows - shares * self.centre
        return rows / self.divisor

    def peaks(self, smoothed: Floats) -> Floats | np.float32:
        if self.peak is None:
            return np.float32(1)
        peaks = smoothed.max(1, keepdims=True)
        if self.peak == "size":
            peaks = np.maximum(peaks, -smoothed.min(1, keepdims=True))
        elif self.peak == "span":
            peaks = (peaks - smoothed.min(1, keepdims=True)) / np.float32(SPAN_STEPS)
        return np.asarray(np.maximum(peaks, self.least_peak))


class Input(NamedTuple):
    """What is known of an activation."""

    seen: Observed
    is_unbounded: bool
    """Whether its rows may be unlike those of any sample, as when it follows a float input."""
    is_rectified: bool
    """Whether the graph keeps it from being negative."""
    smooths_free: bool
    centres_free: bool
    """Whether the weights that make it can do these things at no cost."""


class Candidate(NamedTuple):
    """An encoding, with its `noise` and `cost` as a Form has them."""

    encoding: Encoding
    noise: float
    cost: float


def best(candidates: Sequence[Candidate], price: float) -> Candidate:
    """`price` is the cost that is worth paying to halve the noise."""
    most_noise = _MOST_EXTRA_NOISE * min(each.noise for each in candidates)
    sound = (each for each in candidates if each.noise <= most_noise)
    return min(sound, key=lambda each: each.cost + price * math.log2(each.noise))


def candidates(
    given: Input, weights: scales.Weights, divisor: Floats | None = None
) -> list[Candidate]:
    """The encodings that can hold an activation. With `divisor`, only those that have it."""
    found, mean_square = [], np.square(given.seen.rows, dtype=float).mean()
    power = mean_square * np.square(weights.norms, dtype=float).sum()
    for encoding, rows in _encodings(given, weights, divisor):
        steps = encoding.peaks(rows) * encoding.scale.step
        error = weights.noise(rows, encoding.divisor, steps, corrects_mean=not given.is_unbounded)
        noise = error / (power or 1) + _FLOAT_NOISE
        found.append(Candidate(encoding, noise, _cost(encoding, given, weights)))
    return found


def _encodings(
    given: Input, weights: scales.Weights, divisor: Floats | None
) -> Iterator[tuple[Encoding, Floats]]:
    """Each comes with the sampled rows as it smooths them."""
    is_known = given.seen.rows_seen >= _FEWEST_ROWS_FOR_A_RANGE
    is_bounded = is_known and not given.is_unbounded
    plain = Encoding(np.ones_like(weights.norms), scales.SIGNED, is_proportional=given.is_unbounded)
    # An activation such as Relu's or GELU's has channels that fire rarely. The samples miss their
    # peaks, so a fixed scale would clip the very tokens for which they matter.
    may_fix = is_bounded and _floored(plain, given.seen, given.seen.rows) is None
    for start in (plain, *(_centred(plain, given.seen, weights) if is_known else ())):
        seen = given.seen if start.centre is None else given.seen.less(start.centre)
        for kind in ("fixed", "by row") if may_fix else ("by row",):
            tried = _divisors(seen, weights, kind, given) if divisor is None else [divisor]
            for encoding in (replace(start, divisor=each) for each in tried):
                rows = encoding.smoothed(given.seen.rows)
                if kind == "fixed":
                    yield _fixed(encoding, seen), rows
                    continue
                yield replace(encoding, peak="size"), rows
                yield replace(encoding, peak="span", scale=scales.WHOLE), rows
                if given.is_rectified and encoding.centre is None:
                    yield replace(encoding, peak="top", scale=scales.UNSIGNED), rows
                elif is_bounded and (floored := _floored(encoding, seen, rows)):
                    yield floored, rows


def _centred(plain: Encoding, seen: Observed, weights: scales.Weights) -> Iterator[Encoding]:
    centre = seen.rows.mean(0)
    weighted = centre * np.square(weights.norms, dtype=float)
    if not plain.is_proportional:
        yield replace(plain, centre=centre)
    elif weighted.any():  # the whole centre would swamp a quiet row, so each row gives its share
        projection = np.asarray(weighted / (weighted * centre).sum(), np.float32)
        yield replace(plain, centre=centre, projection=projection)


def _divisors(seen: Observed, weights: scales.Weights, kind: str, given: Input) -> Iterator[Floats]:
    norms = weights.norms
    quantile = _CAUTIOUS_QUANTILE if kind == "fixed" or given.is_unbounded else _TRUSTING_QUANTILE
    smoothings = filter(
        weights.allow, scales.divisors(seen.peaks, norms, quantile, _STRENGTHS[kind])
    )
    for divisor in (np.ones_like(norms), *smoothings):
        if not given.is_unbounded:
            yield divisor
            continue
        # A wild value in a channel that the matrix hardly uses would set its row's scale, and
        # round the channels that count to nothing. So each channel is shrunk to what it weighs.
        weighed = np.maximum(divisor * norms, TINY)
        least = np.sqrt(np.square(weighed).mean()) * _WEAKEST_CHANNEL
        yield np.asarray(divisor * np.maximum(least / weighed, 1), np.float32)


def _fixed(encoding: Encoding, seen: Observed) -> Encoding:
    low, high = (seen.low / encoding.divisor).min(), (seen.high / encoding.divisor).max()
    return replace(encoding, scale=Scale.spanning(low * _HEADROOM, high * _HEADROOM))


def _floored(encoding: Encoding, seen: Observed, rows: Floats) -> Encoding | None:
    """Activations such as GELU's have a floor, and need few of the 256 values below zero."""
    depth = -float((seen.low / encoding.divisor).min(initial=0)) * _HEADROOM
    usual = float(np.median(rows.max(1)))
    if depth >= usual / 2:
        return None
    zero = math.ceil(255 * depth / (depth + usual))
    least_peak = max(np.float32(depth * (255 - zero) / max(zero, 1)), TINY)
    scale = Scale(np.float32(1 / (255 - zero)), np.uint8(zero))
    return replace(encoding, peak="top", scale=scale, least_peak=least_peak)


def _cost(encoding: Encoding, given: Input, weights: scales.Weights) -> float:
    """Counts the passes over the product's input and over its output."""
    before = _PASSES_FOR_A_PEAK[encoding.peak]
    after = 2 * (encoding.peak is not None) + 2 * (encoding.peak == "span")
    if encoding.projection is not None:
        before, after = before + 4, after + 2
    if not (given.smooths_free and encoding.can_fold(can_centre=given.centres_free)):
        before += (encoding.centre is not None) + bool((encoding.divisor != 1).any())
    rows, columns = (max(size, _NARROWEST) for size in weights.shape)
    return _PASS_IN_MULTIPLICATIONS * (before / columns + after / rows)
