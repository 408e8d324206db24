"""The values that a model's activations take on samples, in memory that the samples do not grow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortkit.rewrite.showing import arrays_of, showing
from ortkit.rewrite.working import WorkingModel

Floats: TypeAlias = NDArray[np.float32]
RunSamples: TypeAlias = Callable[[WorkingModel], Iterable[Mapping[str, Any]]]
"""Gives a model's outputs for each calibration sample in turn."""
Loudness: TypeAlias = Literal["peak", "swing"]
"""An image's or clip's largest size, or the widest gap between two values of a channel."""

_VALUES_KEPT, _FEWEST_ROWS_KEPT, _MOST_ROWS_KEPT = 2**18, 64, 4096
_EXTREMES_KEPT = 8


class Activation(NamedTuple):
    value: str
    axis: int | None
    """The axis of its channels, or None if all its values count as one channel."""


class Observed:
    """An activation's range in each channel, and a uniform sample of its rows."""

    def __init__(self, channels: int, rank: int) -> None:
        self.rank = rank
        self.low, self.high = (np.full(channels, end, np.float32) for end in (np.inf, -np.inf))
        self.rows = np.zeros((0, channels), np.float32)
        self.extremes = self.rows
        """The longest rows of all, which a uniform sample would miss."""
        self.rows_seen = self.runs = 0
        self.items = 0
        """With channels on axis 1, the number of images or clips."""
        self.quietest: dict[Loudness, float] = {"peak": np.inf, "swing": np.inf}
        """The least loudness of those items, other than 0."""
        self._room = min(max(_VALUES_KEPT // channels, _FEWEST_ROWS_KEPT), _MOST_ROWS_KEPT)
        self._random = np.random.default_rng(0)

    def add(self, array: Floats, axis: int | None) -> None:
        rows = (array if axis is None else np.moveaxis(array, axis, -1)).reshape(-1, len(self.low))
        if axis == -1:
            known = np.concatenate([self.extremes, _longest(rows)])
            self.extremes = _longest(known)
        ends = self._add_items(array.reshape(*array.shape[:2], -1)) if axis == 1 else rows
        self.low = np.minimum(self.low, ends.min(0))
        self.high = np.maximum(self.high, ends.max(0))
        free = self._room - len(self.rows)
        if free:
            self.rows = np.concatenate([self.rows, rows[:free]])
        # Reservoir sampling: the n-th row takes a random one of n places, few of which exist.
        places = self._random.integers(self.rows_seen + 1 + np.arange(len(rows)))[free:]
        is_kept = places < self._room
        self.rows[places[is_kept]] = rows[free:][is_kept]
        self.rows_seen += len(rows)
        self.runs += 1

    def _add_items(self, items: Floats) -> Floats:
        """Returns each item's highest and lowest values, by channel."""
        top, bottom = items.max(2), items.min(2)
        for measure, least in self.quietest.items():
            levels = (np.maximum(top, -bottom) if measure == "peak" else top - bottom).max(1)
            self.quietest[measure] = float(levels[levels > 0].min(initial=least))
        self.items += len(items)
        return np.concatenate([top, bottom])

    def less(self, centre: Floats) -> Observed:
        """What would have been seen of the activation minus `centre`."""
        moved = copy(self)
        moved.low, moved.high, moved.rows = (
            self.low - centre,
            self.high - centre,
            self.rows - centre,
        )
        return moved

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.low, self.high]).all())

    @property
    def peaks(self) -> Floats:
        """The largest size in each channel."""
        return np.maximum(self.high, -self.low)


def _longest(rows: Floats) -> Floats:
    return np.asarray(rows[np.einsum("nk,nk->n", rows, rows).argsort()[-_EXTREMES_KEPT:]])


def observe(
    model: WorkingModel, activations: Collection[Activation], run: RunSamples
) -> dict[Activation, Observed]:
    """Activations that were empty in every sample, or not finite in one, are left out."""
    found: dict[Activation, Observed] = {}
    for outputs in run(showing(model, (each.value for each in activations))):
        for each in activations:
            for array in arrays_of(model, each.value, outputs):
                if each not in found:
                    channels = 1 if each.axis is None else array.shape[each.axis]
                    found[each] = Observed(channels, array.ndim)
                found[each].add(array, each.axis)
    return {each: seen for each, seen in found.items() if seen.is_finite}
