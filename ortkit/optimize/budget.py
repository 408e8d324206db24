"""The time that one run of `optimize` may take."""

from collections.abc import Hashable
from time import monotonic

_FOR_THE_SEARCH = 0.95  # the rest is for the last race, and for writing


class Budget:
    """It starts when it is made, and every provider and every part of a folder draws on it."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.end = seconds, monotonic() + seconds * _FOR_THE_SEARCH
        self._costs: dict[Hashable, float] = {}

    def record(self, work: Hashable, started: float) -> None:
        self._costs[work] = monotonic() - started

    def allows(self, work: Hashable) -> bool:
        """Whether there is time to do this work again, if it takes as long as it last did."""
        return monotonic() + self._costs.get(work, 0) < self.end


def share_of(deadline: float, share: float) -> float:
    """The moment when this share of the time up to `deadline` will have passed."""
    now = monotonic()
    return now + (deadline - now) * share
