"""Pools' statistics for Prometheus. It needs the `metrics` extra."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ortkit.errors import OptionsError, OrtkitError
from ortkit.serving import Pool, PoolStats, times_of

if TYPE_CHECKING:
    from prometheus_client import Metric

__all__ = ["PoolCollector"]

_OUTCOMES = ("completed", "failed", "cancelled", "timed_out", "rejected")
_SECONDS = [*(float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)), math.inf]
_ROWS = [*(2**power for power in range(11)), math.inf]
_TIMES = {
    "queue": "From a completed request's call until a worker took it.",
    "compute": "From then until its answer.",
    "latency": "From its call until its answer.",
}
_COUNTERS = {
    "cells": "Rows times padded length, over the runs that gave answers.",
    "padded_cells": "How many of those cells were padding.",
    "verified": "Merged requests that were compared with a solo run.",
}
_GAUGES = {"waiting": "Requests in the queue.", "running": "Requests with a worker."}


class PoolCollector:
    """A prometheus_client collector. It reads the pools when it is scraped, and keeps nothing.

    Args:
        pools: Each pool, by the value of its metrics' `pool` label.

    Raises:
        OptionsError: `pools` does not map names to pools.
        OrtkitError: prometheus_client is not installed.
    """

    def __init__(self, pools: Mapping[str, Pool]) -> None:
        if find_spec("prometheus_client") is None:
            raise OrtkitError(
                "PoolCollector needs prometheus_client. Run: pip install prometheus-client "
                '(it is what the extra "ortkit[metrics]" installs)'
            )
        items = pools.items() if isinstance(pools, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and isinstance(pool, Pool) for name, pool in items):
            raise OptionsError('PoolCollector takes pools by name, as in {"embeddings": pool}.')
        self._pools = pools

    def collect(self) -> Iterator[Metric]:
        """The metrics as they are now. The registry calls this."""
        from prometheus_client import core

        pools = dict(self._pools)
        stats = {name: pool.stats() for name, pool in pools.items()}
        yield from _counts(stats)
        yield _batch_sizes(stats)
        times = {name: times_of(pool) for name, pool in pools.items()}
        for kind, text in _TIMES.items():
            family = core.HistogramMetricFamily(
                f"ortkit_pool_{kind}_seconds", text, labels=["pool"]
            )
            for name, each in times.items():
                counts = [(_bound(end), each[kind].count_up_to(end)) for end in _SECONDS]
                family.add_metric([name], counts, each[kind].total)
            yield family


def _counts(stats: Mapping[str, PoolStats]) -> Iterator[Metric]:
    from prometheus_client import core

    requests = core.CounterMetricFamily(
        "ortkit_pool_requests", "Requests, by how they ended.", labels=["pool", "outcome"]
    )
    held = core.GaugeMetricFamily(
        "ortkit_pool_held_back", "1 while some requests are not merged or padded.", labels=["pool"]
    )
    for name, each in stats.items():
        held.add_metric([name], each.solo_reason is not None)
        for outcome in _OUTCOMES:
            requests.add_metric([name, outcome], getattr(each, outcome))
    yield from (requests, held)
    for field, text in {**_COUNTERS, **_GAUGES}.items():
        kind = core.CounterMetricFamily if field in _COUNTERS else core.GaugeMetricFamily
        family = kind(f"ortkit_pool_{field}", text, labels=["pool"])
        for name, each in stats.items():
            family.add_metric([name], getattr(each, field))
        yield family


def _batch_sizes(stats: Mapping[str, PoolStats]) -> Metric:
    from prometheus_client import core

    family = core.HistogramMetricFamily("ortkit_pool_batch_size", "Rows in a run.", labels=["pool"])
    for name, each in stats.items():
        sizes = each.batch_sizes.items()
        counts = [(_bound(end), sum(n for rows, n in sizes if rows <= end)) for end in _ROWS]
        family.add_metric([name], counts, sum(rows * runs for rows, runs in sizes))
    return family


def _bound(end: float) -> str:
    return "+Inf" if end == math.inf else str(float(end))
