"""A convolution's weights in int8, and the error that it makes. This module knows arrays only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ortkit.rewrite.int8 import scales
from ortkit.rewrite.int8.calibration import Floats
from ortkit.rewrite.int8.channels import Layout

_NEIGHBOUR_CORRELATION = 0.85
_LARGEST_COVARIANCE = 1200
# With few rows, channels seem correlated by chance, so each variance is raised to offset that.
_DOUBT = 0.1
_LARGEST_BIAS = 2**30  # in steps; it is added in 32 bits


class Kernel(NamedTuple):
    weights: NDArray[np.int8]
    steps: Floats
    means: Floats
    """The mean that each output channel should have, in those steps."""

    def bias(self, held: Floats, step: np.float32) -> NDArray[np.int32]:
        """That which gives the output its true mean, when the input's bytes hold these rows."""
        found = _times(self.weights, held.mean(0))
        return np.asarray(np.rint((self.means - found) / step), np.int32)


def store(kernel: Floats, bias: Floats, rows: Floats, given: Layout, made: Layout) -> Kernel:
    """`rows` are a sample of the input. `given` is its layout, and `made` is the output's."""
    kernel, bias = kernel[made.picks], bias[made.picks] + made.shift / made.gain
    weights = _reading(kernel, given)
    least_steps = np.abs(bias) / given.scale.step / np.float32(_LARGEST_BIAS)
    steps = np.maximum(_steps(weights), least_steps)
    whole = _round(weights, steps, _covariance(weights, kernel.shape[2:], given.held(rows)))
    whole = np.moveaxis(whole.reshape(len(kernel), *kernel.shape[2:], -1), -1, 1)
    return Kernel(whole, steps * made.gain, (bias + _times(kernel, rows.mean(0))) / steps)


def noise(kernel: Floats, rows: Floats, given: Layout, output_steps: Floats | float) -> float:
    """What rounding the input, the weights and the output adds, as a `Form` has it."""
    held, weights, squares = given.held(rows), _reading(kernel, given), np.square(kernel)
    of_input = _times(squares, np.square(given.restored(given.rounded(held)) - rows).mean(0))
    variances = _by_output(held.var(0), *weights.shape[::2]).sum(1) * weights.shape[1]
    if (covariance := _covariance(weights, kernel.shape[2:], held)) is not None:
        # Of a weight's error, `_round` leaves the part that the other inputs do not predict.
        factor = np.linalg.cholesky(covariance + np.eye(len(covariance)) * scales.TINY)
        variances *= np.square(factor.diagonal()).sum() / np.square(factor).sum()
    others = np.square(_steps(weights)) * variances + np.square(output_steps)
    power = max(squares.sum() * np.square(rows).mean(), scales.TINY)
    return float((of_input + others / 12).sum() / power)


def _by_output(channels: Floats, count: int, width: int) -> Floats:
    """For each of `count` output channels, the numbers of the `width` channels that it reads."""
    return np.repeat(channels.reshape(-1, width), count * width // len(channels), axis=0)


def _times(kernel: Floats | NDArray[np.int8], channels: Floats) -> Floats:
    """A convolution's output, for an input that has these values at every position."""
    sums = kernel.reshape(*kernel.shape[:2], -1).sum(2)
    return np.asarray((sums * _by_output(channels, *sums.shape)).sum(1))


def _reading(kernel: Floats, layout: Layout) -> Floats:
    """The weights for what the bytes hold, in the runtime's order: output, position, channel."""
    weights = np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1, kernel.shape[1])
    if layout.back is None:
        return weights / _by_output(layout.gain, *kernel.shape[:2])[:, None]
    return weights @ layout.back.T


def _steps(weights: Floats) -> Floats:
    return scales.column_steps(weights.reshape(len(weights), -1).T)


def _covariance(weights: Floats, sizes: Sequence[int], rows: Floats) -> NDArray[np.float64] | None:
    """Of the inputs under a kernel: measured between channels, and assumed between positions.

    For a large kernel it is that of two channels, since `column_steps` limits them in pairs.
    """
    _, positions, width = weights.shape
    part = width if positions * width <= _LARGEST_COVARIANCE else 2
    if width % part or positions * part > _LARGEST_COVARIANCE:
        return None
    covariance = np.eye(part)
    if rows.shape[1] == part:
        covariance = np.atleast_2d(np.cov(rows.T, ddof=0))
        covariance += np.diag(covariance.diagonal()) * width / len(rows) * _DOUBT
    for size in reversed(sizes):
        distances = np.abs(np.arange(size) - np.arange(size)[:, None])
        covariance = np.kron(_NEIGHBOUR_CORRELATION**distances, covariance)
    return covariance


def _round(
    weights: Floats, steps: Floats, covariance: NDArray[np.float64] | None
) -> NDArray[np.int8]:
    """Rounds weights from `_reading`, so that the errors of those with like inputs cancel."""
    if covariance is None:
        return np.asarray(np.rint(weights / steps[:, None, None]), np.int8)
    count, positions, _ = weights.shape
    parts = weights.reshape(count, positions, -1, len(covariance) // positions).swapaxes(1, 2)
    matrix, repeated = parts.reshape(-1, len(covariance)).T, np.repeat(steps, parts.shape[1])
    whole = scales.round_columns(matrix, repeated, covariance.astype(np.float32)).weights
    return whole.T.reshape(parts.shape).swapaxes(1, 2).reshape(weights.shape)
