"""Choosing scales, and rounding weights. This module knows arrays only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortkit.rewrite.int8.calibration import Floats, Observed

TINY = np.float32(1e-12)
"""The least scale, so that zeros divide safely."""

_SMOOTHING_STRENGTHS = (0.5, 0.7, 0.85, 1.0)
_COLUMNS_TRIED = 128
_DAMPING, _ROWS_IN_A_BLOCK = 0.02, 32


class Scale(NamedTuple):
    """A uint8 `q` stands for `(q - zero) * step`."""

    step: np.float32
    zero: np.uint8

    @classmethod
    def spanning(cls, low: float, high: float) -> Scale:
        """The finest that holds this range, and zero."""
        low, high = min(float(low), 0), max(float(high), 0)
        step = max(np.float32((high - low) / 255), TINY)
        return cls(step, np.uint8(round(-low / float(step))))


class Rounded(NamedTuple):
    weights: NDArray[np.int8]
    steps: Floats
    """One for each column."""
    error: Floats
    """What rounding took from each weight."""


def column_steps(matrix: Floats) -> Floats:
    """The finest steps at which every x86 processor computes the same product.

    Without VNNI the runtime adds the products of rows 2k and 2k + 1 in 16 bits. That saturates
    unless the two weights add up to 128 at most.
    """
    pairs = matrix[:-1:2] + matrix[1::2]
    largest = np.maximum(np.abs(matrix).max(0), np.abs(pairs).max(0, initial=0))
    return np.asarray(np.maximum(largest / 127, TINY), np.float32)


def round_columns(
    matrix: Floats, least_steps: Floats | np.float32 = TINY, covariance: Floats | None = None
) -> Rounded:
    """`covariance` is that of the inputs which the matrix's rows multiply, if it is known."""
    steps = np.maximum(column_steps(matrix), least_steps)
    exact = np.asarray(matrix / steps, np.float32)
    whole = np.rint(exact) if covariance is None else _round_in_turn(exact, covariance)
    return Rounded(whole.astype(np.int8), steps, matrix - whole * steps)


def _round_in_turn(exact: Floats, covariance: Floats) -> Floats:
    """Later rows make up for each row's error, where their inputs are correlated with its own.

    This is GPTQ (Frantar et al., 2022).
    """
    damping = _DAMPING * (covariance.diagonal() + covariance.diagonal().mean()) + TINY
    shares = np.linalg.cholesky(np.linalg.inv(covariance + np.diag(damping.astype(np.float64))))
    shares = (shares / shares.diagonal()).astype(np.float32)
    whole, errors = np.zeros_like(exact), np.zeros_like(exact)
    for start in range(0, len(exact), _ROWS_IN_A_BLOCK):
        block = slice(start, start + _ROWS_IN_A_BLOCK)
        for row, wanted in enumerate(exact[block] - shares[block, :start] @ errors[:start], start):
            wanted -= shares[row, start:row] @ errors[start:row]
            partner = whole[row - 1] if row % 2 else 0  # see column_steps
            whole[row] = np.rint(wanted).clip(-128 - partner, 128 - partner).clip(-127, 127)
            errors[row] = wanted - whole[row]
    return whole


class NoiseEstimate:
    """The squared error that rounding adds to `rows @ matrix`, for any smoothing.

    Smoothing divides each channel of the rows, and multiplies the matrix to match. It moves the
    range of outlying channels into the weights (Xiao et al., SmoothQuant, 2022).
    """

    def __init__(self, seen: Observed, matrix: Floats) -> None:
        self.norms = np.sqrt(np.square(matrix).sum(1))
        self._variances, self._columns = seen.rows.var(0), matrix.shape[1]
        self._tried = matrix[:, :: max(1, self._columns // _COLUMNS_TRIED)].copy()

    def __call__(self, divisor: Floats, steps: Floats | np.float32) -> float:
        """`steps` is the step of the smoothed rows, or that of each."""
        of_rows = np.square(steps).mean() * np.square(divisor * self.norms).sum()
        of_columns = np.square(column_steps(self._tried * divisor[:, None])).mean() * self._columns
        return float(of_rows + of_columns * (self._variances / np.square(divisor)).sum())


def divisors(peaks: Floats, norms: Floats, quantile: float) -> Iterator[Floats]:
    """Smoothings to try. Channels below a quantile count as that large.

    A channel that was quiet in calibration may not be later, so it must not be magnified.
    """
    peaks = np.maximum(peaks, max(np.quantile(peaks, quantile), peaks.max() * 1e-3, TINY))
    norms = np.maximum(norms, max(np.median(norms) / 4, norms.max() * 1e-3, TINY))
    for strength in _SMOOTHING_STRENGTHS:
        divisor = peaks**strength / norms ** (1 - strength)
        yield np.asarray(divisor / np.median(divisor), np.float32)


def best_divisor(
    candidates: Iterator[Floats], noise: Callable[[Floats], float], least_gain: float
) -> Floats:
    """The one with the least noise, or ones if that does not divide the noise by `least_gain`."""
    best = min(candidates, key=noise)
    ones = np.ones_like(best)
    return best if noise(best) * least_gain < noise(ones) else ones
