"""Durations, counted in a fixed number of bins."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate

# Each bin's upper end: every number of two significant digits, from a microsecond to a day.
_ENDS = [float(f"{digits}e{power}") for power in range(-7, 4) for digits in range(10, 100)]


class Histogram:
    def __init__(self) -> None:
        self.total = 0.0
        """The sum of the durations, in seconds."""
        self.counts = [0] * (len(_ENDS) + 1)

    def add(self, seconds: float) -> None:
        self.total += seconds
        self.counts[bisect_left(_ENDS, seconds)] += 1

    def copy(self) -> Histogram:
        copy = Histogram()
        copy.total, copy.counts = self.total, self.counts.copy()
        return copy

    def count_up_to(self, seconds: float) -> int:
        """Exact if `seconds` has two significant digits, or is infinite."""
        return sum(self.counts[: bisect_left(_ENDS, seconds) + 1])

    def percentiles(self, *percents: int) -> list[float]:
        """In seconds, each within 5%. They are 0 if nothing has been counted."""
        reached = list(accumulate(self.counts))
        bins = (bisect_left(reached, reached[-1] * percent / 100) for percent in percents)
        return [_middle(index) if reached[-1] else 0.0 for index in bins]


def _middle(index: int) -> float:
    return (_ENDS[max(index - 1, 0)] + _ENDS[min(index, len(_ENDS) - 1)]) / 2
