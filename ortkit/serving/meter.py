"""The running totals behind PoolStats. They take the same memory however long a pool lives."""

import threading
from collections import Counter
from typing import Literal, TypeAlias

from ortkit.serving.histogram import Histogram
from ortkit.serving.stats import PoolStats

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
                completed=self.outcomes["completed"],
                failed=self.outcomes["failed"],
                cancelled=self.outcomes["cancelled"],
                timed_out=self.outcomes["timed_out"],
                rejected=self.outcomes["rejected"],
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
