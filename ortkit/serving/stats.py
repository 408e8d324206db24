"""What a pool has done so far."""

from collections.abc import Mapping
from dataclasses import dataclass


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
