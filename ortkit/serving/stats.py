"""What a pool has done so far."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Outcome: TypeAlias = Literal["completed", "failed", "cancelled", "timed_out", "rejected"]


@dataclass(frozen=True, kw_only=True)
class PoolStats:
    """Counts since the pool was made. docs/serving.md describes each field."""

    waiting: int
    running: int
    completed: int
    failed: int
    cancelled: int
    timed_out: int
    rejected: int
    mean_queue_ms: float
    mean_compute_ms: float
    batch_sizes: Mapping[int, int]
    cells: int
    padded_cells: int
    padding_waste: float
    verified: int
    solo_reason: str | None


class Meter:
    """The running totals behind PoolStats. They take the same memory however long a pool lives."""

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
