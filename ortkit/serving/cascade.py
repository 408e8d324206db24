"""Cascade: a cheap stage scores every candidate, and a costly one only the best."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ortkit._util.text import format_shape, suggest
from ortkit.errors import InputError, OptionsError, RunError, TensorError
from ortkit.memory import host
from ortkit.memory.dtypes import Array

Stage: TypeAlias = Callable[[Mapping[str, Any]], ArrayLike]
"""A function from feeds to one score for each row."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """The rows that the fine stage scored, highest first. Ties keep their order."""

    indices: Array
    """Each one's row among the candidates."""
    scores: Array
    """Each one's score from the fine stage."""


class Cascade:
    """Ranks candidates with a cheap stage, and then the best of them with a costly one.

    Args:
        coarse: The cheap stage: a function from feeds to one score per row.
        fine: The costly stage.
        keep: How many rows go on to `fine`.
        threshold: With this many rows or fewer, `coarse` is skipped.
        batch_axes: The feeds that hold candidates, each with its axis. By default, the first axis
            of every feed, except that one with a single row or no axes is shared by all.
    """

    def __init__(
        self,
        coarse: Stage,
        fine: Stage,
        keep: int = 16,
        threshold: int = 30,
        *,
        batch_axes: Mapping[str, int] | None = None,
    ) -> None:
        for name, value, least in (("keep", keep, 1), ("threshold", threshold, 0)):
            if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
                raise OptionsError(f"{name} must be a whole number from {least}, not {value!r}.")
        if not (callable(coarse) and callable(fine)):
            raise OptionsError("A stage is a function from feeds to scores. Wrap a session in one.")
        self._coarse, self._fine = coarse, fine
        self._keep, self._threshold = keep, threshold
        self._batch_axes = batch_axes

    def rank(self, feeds: Mapping[str, Any], always: Iterable[int] = ()) -> Ranking:
        """Rank the candidates in `feeds`. The rows in `always` go on to `fine` in any case.

        Raises:
            InputError: The feeds hold different numbers of rows.
            RunError: A stage did not return one number for each row.
        """
        if not isinstance(feeds, Mapping):
            raise InputError(f"Feeds are a dict from names to values, not {type(feeds).__name__}.")
        axes, count = self._layout(feeds)
        forced = _checked_rows(always, count)
        rows = np.arange(count)
        if not count:
            return Ranking(rows, np.empty(0, np.float32))
        if count > self._threshold:
            best = _best_first(_scores("coarse", self._coarse, feeds, count))[: self._keep]
            rows = np.union1d(best, forced)
            kept = {name: np.take(_array(name, feeds[name]), rows, axes[name]) for name in axes}
            feeds = {**feeds, **kept}
        scores = _scores("fine", self._fine, feeds, len(rows))
        order = _best_first(scores)
        return Ranking(rows[order], scores[order])

    def _layout(self, feeds: Mapping[str, Any]) -> tuple[Mapping[str, int], int]:
        """The feeds that hold candidates, each with its axis, and how many they hold."""
        axes = self._batch_axes
        if axes is None:
            leading = {name: _shape(name, value)[:1] for name, value in feeds.items()}
            many = [name for name, size in leading.items() if size not in ((), (1,))]
            axes = dict.fromkeys(many or [name for name, size in leading.items() if size], 0)
        counts = {}
        for name, axis in axes.items():
            if name not in feeds:
                raise InputError(f"batch_axes names no feed with {name!r}. {suggest(name, feeds)}")
            shape = _shape(name, feeds[name])
            if not -len(shape) <= axis < len(shape):
                raise InputError(f"Feed {name!r} has shape {format_shape(shape)}: no axis {axis}.")
            counts[name] = shape[axis]
        if len(set(counts.values())) != 1:
            raise InputError(
                f"The feeds must hold one row per candidate, and their counts are {counts}. "
                "If some are shared by all candidates, name the others in batch_axes."
            )
        return axes, next(iter(counts.values()))


def _array(name: str, value: Any) -> Array:
    try:
        return host.as_array(value)
    except TensorError as error:
        raise TensorError(f"Feed {name!r}: {error}") from error


def _shape(name: str, value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else _array(name, value).shape


def _checked_rows(always: Iterable[int], count: int) -> Array:
    if not isinstance(always, Iterable) or getattr(always, "shape", None) == ():
        raise InputError(f"always must be a list of row indices, such as [0], not {always!r}.")
    rows = list(always)
    for row in rows:
        if isinstance(row, bool) or not isinstance(row, int | np.integer) or not 0 <= row < count:
            raise InputError(f"always holds {row!r}, and the rows run from 0 to {count - 1}.")
    return np.array(rows, np.intp)


def _scores(which: str, stage: Stage, feeds: Mapping[str, Any], count: int) -> Array:
    returned = stage(feeds)
    try:
        scores = host.as_array(returned)
    except TensorError as error:
        raise RunError(f"The {which} stage must return one number for each row. {error}") from error
    if (
        scores.dtype.kind in "OUSc"
        or scores.size != count
        or scores.shape[:1] not in ((count,), ())
    ):
        raise RunError(
            f"The {which} stage must return one number for each of its {count} rows, "
            f"not {scores.dtype} {format_shape(scores.shape)}."
        )
    scores = scores.reshape(count)
    if (missing := np.flatnonzero(scores != scores)).size:
        raise RunError(f"The {which} stage scored row {missing[0]} as NaN, which has no rank.")
    return scores


def _best_first(scores: Array) -> Array:
    # Sorted backwards and reversed, as negating would wrap unsigned scores.
    return len(scores) - 1 - np.argsort(scores[::-1], kind="stable")[::-1]
