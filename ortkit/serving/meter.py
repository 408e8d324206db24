"""The running totals behind PoolStats. They take the same memory however long a pool lives."""

import threading
from collections import Counter
from typing import Literal, TypeAlias

from ortkit.serving.stats import PoolStats

Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "timed_out", "rejected"]


class Meter:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # collecting an unfinished `map` counts from anywhere
        self.outcomes: Counter[Outcome] = Counter()
        self.running = 0
        self.queue_seconds = self.compute_seconds = 0.0
        self.verified = 0
        self.solo_reason: str | None = None
        self._batch_sizes: Counter[int] = Counter()
        self._cells = self._padding = 0

    def count_run(self, rows: int, cells: int, padding: int = 0) -> None:
        with self.lock:
            self._batch_sizes[rows] += 1
            self._cells += cells
            self._padding += padding

    def read(self, waiting: int) -> PoolStats:
        with self.lock:
            to_mean_ms = 1000 / max(1, self.outcomes["completed"])
            return PoolStats(
                waiting=waiting,
                running=self.running,
                completed=self.outcomes["completed"],
                failed=self.outcomes["failed"],
                cancelled=self.outcomes["cancelled"],
                timed_out=self.outcomes["timed_out"],
                rejected=self.outcomes["rejected"],
                mean_queue_ms=self.queue_seconds * to_mean_ms,
                mean_compute_ms=self.compute_seconds * to_mean_ms,
                batch_sizes=dict(sorted(self._batch_sizes.items())),
                cells=self._cells,
                padded_cells=self._padding,
                padding_waste=self._padding / max(1, self._cells),
                verified=self.verified,
                solo_reason=self.solo_reason,
            )
