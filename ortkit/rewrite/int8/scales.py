"""Choosing scales, and rounding weights. This module knows arrays only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortkit.rewrite.int8.calibration import Floats

TINY = np.float32(1e-12)
"""The least scale, so that zeros divide safely."""

_COLUMNS_TRIED = 128
_MOST_TIED_ERROR = 3  # the factor by which smoothing may raise the error of a tied table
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


SIGNED = Scale(np.float32(1 / 127), np.uint8(128))
UNSIGNED = Scale(np.float32(1 / 255), np.uint8(0))
WHOLE = Scale(np.float32(1), np.uint8(0))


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


class Weights:
    """What choosing an encoding needs to know of the matrices that multiply one activation.

    Args:
        is_tied: Whether an embedding table shares one of them.
    """

    def __init__(self, matrices: Iterable[Floats], *, is_tied: bool) -> None:
        squares, samples, columns = [], [], 0
        for matrix in matrices:
            squares.append(np.einsum("kn,kn->k", matrix, matrix, dtype=float))
            samples.append(matrix[:, :: max(1, matrix.shape[1] // _COLUMNS_TRIED)].copy())
            columns += matrix.shape[1]
        self.norms: Floats = np.sqrt(np.sum(squares, axis=0)).astype(np.float32)
        self.shape = len(self.norms), columns
        self._sample = np.concatenate(samples, axis=1)[:, :: len(samples)].copy()
        self._is_tied = is_tied
        self._known: dict[bytes, float] = {}

    def allow(self, divisor: Floats) -> bool:
        """A tied table undoes the smoothing, which magnifies the error in its other channels."""
        if not self._is_tied:
            return True
        smoothed = self._rounding(divisor) * np.square(1 / divisor, dtype=float).mean()
        return bool(smoothed <= self._rounding(np.ones_like(divisor)) * _MOST_TIED_ERROR**2)

    def noise(
        self, rows: Floats, divisor: Floats, steps: Floats | np.float32, *, corrects_mean: bool
    ) -> float:
        """The squared error in a row's product, if the smoothed `rows` are rounded to `steps`."""
        # The errors are measured, because zeros have none, and a Relu gives mostly zeros.
        errors = rows / steps
        errors -= np.rint(errors)
        errors *= steps
        of_rows = _mean_squares(errors) * np.square(divisor * self.norms, dtype=float)
        power = _mean_squares(rows - rows.mean(0) if corrects_mean else rows).sum()
        return float(of_rows.sum() + self._rounding(divisor) * self.shape[1] * power)

    def _rounding(self, divisor: Floats) -> float:
        """The mean squared error of a weight that is smoothed and then rounded."""
        if (key := divisor.tobytes()) not in self._known:
            steps = column_steps(self._sample * divisor[:, None])
            self._known[key] = np.square(steps, dtype=float).mean() / 12
        return self._known[key]


def _mean_squares(rows: Floats) -> NDArray[np.float64]:
    return np.asarray(np.einsum("nk,nk->k", rows, rows) / len(rows), float)


def divisors(
    peaks: Floats, norms: Floats, quantile: float, strengths: Iterable[float]
) -> Iterator[Floats]:
    """Smoothings to try. Peaks below their `quantile` are first raised to it.

    Smoothing divides each channel of the rows, and multiplies the matrix to match. It moves the
    range of outlying channels into the weights (Xiao et al., SmoothQuant, 2022).
    """
    peaks = np.maximum(peaks, max(np.quantile(peaks, quantile), peaks.max() * 1e-3, TINY))
    norms = np.maximum(norms, max(np.median(norms) / 4, norms.max() * 1e-3, TINY))
    for strength in strengths:
        divisor = peaks**strength / norms ** (1 - strength)
        yield np.asarray(divisor / np.median(divisor), np.float32)
