"""What a pool has done so far. The totals take the same memory however long it lives."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, TypeAlias, get_args


@dataclass(frozen=True, kw_only=True)
class PoolStats:
    """Counts since the pool was made. `Pool.stats` gives them."""

    waiting: int
    """Requests in the queue now."""
    running: int
    """Requests with a worker now."""
    completed: int
    """Requests that were answered."""
    failed: int
    """Requests that ended with an error."""
    cancelled: int
    """Requests that were withdrawn or stopped."""
    timed_out: int
    """Requests that had no answer within their timeout."""
    rejected: int
    """Requests that a full queue refused."""
    mean_queue_ms: float
    """For completed requests: from the call until a worker took it."""
    mean_compute_ms: float
    """For completed requests: from then until the answer."""
    batch_sizes: Mapping[int, int]
    """Rows in a run, mapped to the number of such runs that gave answers.

    Without batching, and for feeds on a device, a request counts as one row. Rows that only fill
    a bucket count as padding.
    """
    cells: int
    """Rows times padded length, over those runs."""
    padded_cells: int
    """How many of `cells` were padding."""
    padding_waste: float
    """`padded_cells` over `cells`."""
    verified: int
    """Merged requests that were compared with a solo run."""
    solo_reason: str | None
    """Why some requests are not being merged or padded now, or None."""
    p50_ms: float = 0.0
    """For completed requests: the median time from the call until the answer, within 5%."""
    p90_ms: float = 0.0
    """The time within which 90% of them were answered."""
    p95_ms: float = 0.0
    """The same for 95%."""
    p99_ms: float = 0.0
    """The same for 99%."""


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


Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "timed_out", "rejected"]


class Meter:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # collecting an unfinished `map` counts from anywhere
        self.outcomes: Counter[Outcome] = Counter()
        self.running = 0
        self.queue, self.compute, self.latency = Histogram(), Histogram(), Histogram()
        self._verified = 0
        self._batch_sizes: Counter[int] = Counter()
        self._cells = self._padding = 0

    def count_run(self, rows: int, cells: int, padding: int = 0) -> None:
        with self.lock:
            self._batch_sizes[rows] += 1
            self._cells += cells
            self._padding += padding

    def count_verified(self, requests: int) -> None:
        with self.lock:
            self._verified += requests

    def read_times(self) -> dict[str, Histogram]:
        with self.lock:
            times = {"queue": self.queue, "compute": self.compute, "latency": self.latency}
            return {name: each.copy() for name, each in times.items()}

    def read(self, waiting: int, solo_reason: str | None) -> PoolStats:
        with self.lock:
            to_mean_ms = 1000 / max(1, self.outcomes["completed"])
            p50, p90, p95, p99 = self.latency.percentiles(50, 90, 95, 99)
            return PoolStats(
                waiting=waiting,
                running=self.running,
                **{outcome: self.outcomes[outcome] for outcome in get_args(Outcome)},
                mean_queue_ms=self.queue.total * to_mean_ms,
                mean_compute_ms=self.compute.total * to_mean_ms,
                batch_sizes=dict(sorted(self._batch_sizes.items())),
                cells=self._cells,
                padded_cells=self._padding,
                padding_waste=self._padding / max(1, self._cells),
                verified=self._verified,
                solo_reason=solo_reason,
                p50_ms=p50 * 1000,
                p90_ms=p90 * 1000,
                p95_ms=p95 * 1000,
                p99_ms=p99 * 1000,
            )
