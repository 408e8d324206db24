"""Figures over samples, each with a bound that new samples of the same kind should keep to."""

import heapq
import math

import numpy as np

from ortkit.memory.dtypes import Array

_STANDARD_ERRORS = 1.645  # one-sided, at 95%
_ENOUGH_CHANGES = 100
_TAIL, _HEAVIEST_TAIL, _ODDS = 10, 0.5, 10


class Share:
    """A sum of parts over a sum of wholes. Each sample adds one of each."""

    def __init__(self) -> None:
        self.samples = 0
        self._sums = np.zeros(5)

    def add(self, part: float, whole: float = 1) -> None:
        self.samples += 1
        self._sums += part, whole, part * part, part * whole, whole * whole

    @property
    def value(self) -> float | None:
        part, whole = self._sums[:2]
        return float(part / whole) if whole else None

    @property
    def bound(self) -> float | None:
        """The low end of its confidence interval.

        The positions of one sample are not independent, so the error is taken between samples.
        """
        if (value := self.value) is None:
            return None
        _, whole, parts, both, wholes = self._sums
        residuals = max(parts - 2 * value * both + value * value * wholes, 0)
        return max(0, value - _STANDARD_ERRORS * math.sqrt(residuals) / float(whole))


class Kept:
    """The share of accuracy that is kept.

    Where too few answers have changed to count on, its bound comes from what is kept on average.
    """

    def __init__(self) -> None:
        self._seen, self._expected, self._changes = Share(), Share(), 0

    def add(self, seen: Array, expected: Array, whole: Array) -> None:
        """The probabilities of one sample's positions, as `Decisions` has them."""
        self._seen.add(float(seen.sum()), float(whole.sum()))
        self._expected.add(float(expected.sum()), float(whole.sum()))
        self._changes += int((seen < whole).sum())

    @property
    def value(self) -> float | None:
        return self._seen.value

    @property
    def bound(self) -> float | None:
        seen = self.value
        bound = (self._expected if self._changes < _ENOUGH_CHANGES else self._seen).bound
        return None if seen is None or bound is None else min(seen, bound)


class Largest:
    """The largest of the samples' errors, and which sample had it."""

    def __init__(self) -> None:
        self.value: float | None = None
        self.at = ""
        self._tail: list[float] = []

    def add(self, error: float | None, label: str) -> None:
        if error is None:
            return
        if self.value is None or error > self.value:
            self.value, self.at = error, label
        push = heapq.heappush if len(self._tail) <= _TAIL else heapq.heappushpop
        push(self._tail, error)

    @property
    def bound(self) -> float | None:
        """The largest error to expect in ten times as many samples.

        New data is as likely as not to be worse than the worst that was seen. So the largest
        errors are taken to follow a power law, fitted as by Hill (1975), and it is extended.
        """
        tail = sorted(error for error in self._tail if 0 < error < math.inf)
        if self.value is None or len(tail) < 2:
            return self.value
        count = len(tail) - 1
        exponent = min(sum(math.log(error / tail[0]) for error in tail) / count, _HEAVIEST_TAIL)
        return max(self.value, float(tail[0] * (count * _ODDS) ** exponent))
