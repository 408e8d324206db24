"""Error against spread: an output's error, divided by how much the output varies by itself.

The spread is taken about each element's own mean, so no offset can hide an error. It is taken for
each index of each axis, so large channels cannot hide small ones, whichever axis holds them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from ortkit.memory.dtypes import Array

_FEWEST_VALUES = 8  # of one element, to say how much it varies
_ROUNDING = 1e-5  # of a channel's size: a spread below this is no signal
# A rare class or a dead feature barely moves in the samples, and its error matters only on the
# scale of its neighbours. Its spread counts as this share of theirs.
_OF_THE_WIDEST_PROBABILITY, _OF_THE_USUAL_FEATURE = 0.1, 0.5
_FEWEST_FEATURES, _LARGEST_ERROR = 16, 1e30


class ChannelErrors(NamedTuple):
    median: float
    worst: float
    where: str
    """The worst channel, such as "index 4 of axis 2". Empty if there is only one."""


class Spread:
    """How each element of one output varies over the original's answers.

    Axes that hold rows or positions are pooled: `pooled`, and any whose size changes.
    """

    def __init__(self, first: Array, pooled: Collection[int]) -> None:
        self.shape = tuple(1 if axis in pooled else size for axis, size in enumerate(first.shape))
        self._count, self._sum, self._squares = (np.zeros(self.shape) for _ in range(3))
        self._low, self._high = np.full(self.shape, np.inf), np.full(self.shape, -np.inf)
        self._scales: dict[tuple[int | None, bool], Array] = {}

    @property
    def axes(self) -> list[int]:
        """Those that may hold channels."""
        return [axis for axis, size in enumerate(self.shape) if size > 1]

    def add(self, values: Array, real: Array | None) -> None:
        """`real` is false where a value does not count."""
        if values.ndim == len(self.shape):
            sizes = zip(self.shape, values.shape, strict=True)
            self.shape = tuple(old if old == new else 1 for old, new in sizes)
        else:
            self.shape = ()
        values, counted = values.astype(np.float64), True if real is None else real
        lowest = self.pool(values, np.minimum, where=counted, initial=np.inf)
        highest = self.pool(values, np.maximum, where=counted, initial=-np.inf)
        self._low = np.minimum(self.pool(self._low, np.minimum), lowest)
        self._high = np.maximum(self.pool(self._high, np.maximum), highest)
        values = values if real is None else np.where(real, values, 0)
        self._count = self.pool(self._count) + self.count(values, real)
        self._sum = self.pool(self._sum) + self.pool(values)
        with np.errstate(over="ignore"):
            self._squares = self.pool(self._squares) + self.pool(np.square(values))
        self._scales.clear()

    def pool(self, array: Array, by: np.ufunc = np.add, **keywords: Any) -> Array:
        """The array reduced to this spread's shape."""
        axes = tuple(axis for axis, size in enumerate(self.shape) if size == 1)
        is_alike = array.ndim == len(self.shape)
        pooled = by.reduce(array, axes if is_alike else None, keepdims=is_alike, **keywords)
        return np.asarray(pooled, np.float64)

    def count(self, values: Array, real: Array | None) -> Array:
        """How many of the values that count are pooled in each element."""
        if real is None:
            return np.full(self.shape, values.size / math.prod(self.shape))
        return self.pool(real, dtype=np.float64)

    @property
    def mean(self) -> Array:
        return np.asarray(self._sum / np.maximum(self._count, 1))

    def channel_errors(
        self, squares: Array, count: Array, axis: int | None
    ) -> ChannelErrors | None:
        """From the squared errors of `count` values. The median is of the channels along `axis`."""
        ratios: dict[int | None, Array] = {}
        for each in self.axes or (None,):
            errors = self._along(each, self.pool(squares)), self._along(each, self.pool(count))
            with np.errstate(invalid="ignore", divide="ignore"):
                ratios[each] = np.sqrt(errors[0] / errors[1]).ravel() / self._scale(each).ravel()
        ratios = {each: found for each, found in ratios.items() if not np.isnan(found).all()}
        if not ratios:
            return None
        worst = max(ratios, key=lambda each: np.nanmax(ratios[each]))
        where = "" if worst is None else f"index {np.nanargmax(ratios[worst])} of axis {worst}"
        median = np.nanmedian(ratios.get(axis, ratios[worst]))
        return ChannelErrors(_finite(median), _finite(np.nanmax(ratios[worst])), where)

    def worst_position(
        self,
        values: Array,
        errors: Array,
        axis: int | None,
        combine: Callable[[Array], Array] | None,
        *,
        near_ties: bool,
    ) -> float | None:
        """The error of the worst vector along `axis`, such as one token or one row.

        A vector that lies further from the mean than the spread is measured against that distance.
        With `near_ties`, a probability is measured against its whole range: one on the edge of a
        decision moves a long way for a small cause.
        `combine` turns the vectors' squared errors into those that count.
        """
        scale = self._scale(axis, near_ties=near_ties)
        if np.isnan(scale).all():
            return None
        weights = np.nan_to_num(np.reciprocal(scale)).astype(errors.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            wrong = _mean_square(errors * weights, axis)
            away = (values - self.mean.astype(errors.dtype)) * weights
            usual = _mean_square(np.where(np.isfinite(away), away, 0), axis)
            ratios = wrong / np.fmax(usual, 1)
            ratios = combine(ratios) if combine else ratios
            return _finite(math.sqrt(np.fmax.reduce(ratios, None, initial=0)))

    def _along(self, axis: int | None, array: Array, by: np.ufunc = np.add) -> Array:
        others = tuple(each for each in range(array.ndim) if each != axis)
        return np.asarray(by.reduce(array, others, keepdims=True))

    def _scale(self, axis: int | None, *, near_ties: bool = False) -> Array:
        """The spread of each channel along an axis. NaN where too few values were seen."""
        if (axis, near_ties) not in self._scales:
            with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
                self._scales[axis, near_ties] = self._measure(axis, near_ties)
        return self._scales[axis, near_ties]

    def _measure(self, axis: int | None, near_ties: bool) -> Array:
        deviations = np.maximum(self._squares - self._sum * self.mean, 0)
        freedom = self._along(axis, np.maximum(self._count - 1, 0))
        spread = np.sqrt(self._along(axis, deviations) / freedom)
        low, high = (
            self._along(axis, self._low, np.minimum),
            self._along(axis, self._high, np.maximum),
        )
        is_known = self._along(axis, self._count, np.maximum) >= _FEWEST_VALUES
        rounding = _ROUNDING * np.maximum(np.abs(low), np.abs(high))
        varies, is_probability = is_known & (spread > rounding), (low >= 0) & (high <= 1)
        if not varies.any():  # a constant has only its size to be measured against
            return np.where(is_known, np.maximum(rounding / _ROUNDING, _ROUNDING), np.nan)
        usual, is_rectified = np.median(spread[varies]), low == 0
        least = np.where(varies, 0, np.maximum(usual, rounding))
        if is_rectified.sum() >= max(_FEWEST_FEATURES, spread.size / 2):
            least = np.maximum(least, is_rectified * usual * _OF_THE_USUAL_FEATURE)
        widest = spread.max(where=varies & is_probability, initial=0)
        of_probability = np.maximum(widest * _OF_THE_WIDEST_PROBABILITY, (high - low) * near_ties)
        least = np.maximum(least, np.where(is_probability, of_probability, 0))
        return np.where(is_known, np.maximum(spread, least), np.nan)


def _finite(error: float) -> float:
    """A report cannot hold an infinity."""
    return min(float(error), _LARGEST_ERROR)


def _mean_square(array: Array, axis: int | None) -> Array:
    return np.asarray(np.square(array) if axis is None else np.square(array).mean(axis))
