"""What a proof needs of each request's sizes and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import starmap

from ortkit.analysis.coupling.intervals import Interval, Known, Measurement, point
from ortkit.memory.dtypes import Array
from ortkit.shapes.formula import Bounds

_MOST_VERDICTS_KEPT = 4096


class UnprovenError(Exception):
    """Merging may change a value. The message completes a sentence about the node."""


class Conditions:
    """Intervals that must lie within bounds. Once they are all added, any thread may test feeds."""

    def __init__(self) -> None:
        self._needs: list[tuple[Interval, Bounds, str]] = []
        self._readings: dict[Measurement, None] = {}
        self._verdicts: dict[tuple[Bounds, ...], str] = {}

    def require(self, interval: Interval, low: float, high: float, reason: str) -> bool:
        """Make it a condition unless it always holds. False if no request could meet it."""
        if interval.lies_within(low, high):
            return True
        if interval.recipe is None or interval.high < low or interval.low > high:
            return False
        self._needs.append((interval, (low, high), reason))
        self._readings.update(dict.fromkeys(interval.readings()))
        return True

    def admits(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Whether feeds of these shapes meet the conditions that are about sizes alone."""
        sizes = {r: shapes[r.input][r.axis] for r in self._readings if r.of == "size"}
        known: Known = {reading: point(size) for reading, size in sizes.items()}
        return all(
            interval.narrowed(known).lies_within(*bounds)
            for interval, bounds, _ in self._needs
            if sizes.keys() >= set(interval.readings())
        )

    def unmet(self, feeds: Mapping[str, Array]) -> str:
        """The reason for the first condition that these feeds do not meet, or ""."""
        if not self._needs:
            return ""
        taken = tuple([reading.take(feeds) for reading in self._readings])
        if (verdict := self._verdicts.get(taken)) is None:
            known: Known = dict(zip(self._readings, starmap(Interval, taken), strict=True))
            unmet = (
                reason
                for interval, bounds, reason in self._needs
                if not interval.narrowed(known).lies_within(*bounds)
            )
            if len(self._verdicts) >= _MOST_VERDICTS_KEPT:
                self._verdicts.clear()
            verdict = self._verdicts[taken] = next(unmet, "")
        return verdict
