"""What a pool has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass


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
