"""Pools' statistics for Prometheus. It needs the `metrics` extra."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, get_args

from ortkit.errors import OptionsError, OrtkitError
from ortkit.serving import Pool, times_of
from ortkit.serving.stats import Outcome

if TYPE_CHECKING:
    from prometheus_client import Metric

__all__ = ["PoolCollector"]

_SECONDS = [*(float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)), math.inf]
_ROWS = [*(2**power for power in range(11)), math.inf]
_REQUESTS = "Requests, by how they ended."
_HELD_BACK = "1 while some requests are not merged or padded."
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

        counter, gauge = core.CounterMetricFamily, core.GaugeMetricFamily
        histogram = core.HistogramMetricFamily
        families: dict[str, Any] = {}

        def add(kind: type[Any], name: str, text: str, *values: object, **labels: str) -> None:
            if name not in families:
                families[name] = kind(f"ortkit_pool_{name}", text, labels=list(labels))
            families[name].add_metric(list(labels.values()), *values)

        for label, pool in dict(self._pools).items():
            stats = pool.stats()
            for outcome in get_args(Outcome):
                count = getattr(stats, outcome)
                add(counter, "requests", _REQUESTS, count, pool=label, outcome=outcome)
            add(gauge, "held_back", _HELD_BACK, stats.solo_reason is not None, pool=label)
            for kind, fields in ((counter, _COUNTERS), (gauge, _GAUGES)):
                for field, text in fields.items():
                    add(kind, field, text, getattr(stats, field), pool=label)
            sizes = stats.batch_sizes.items()
            counts = [(_bound(end), sum(n for rows, n in sizes if rows <= end)) for end in _ROWS]
            total = sum(rows * runs for rows, runs in sizes)
            add(histogram, "batch_size", "Rows in a run.", counts, total, pool=label)
            for name, times in times_of(pool).items():
                counts = [(_bound(end), times.count_up_to(end)) for end in _SECONDS]
                add(histogram, f"{name}_seconds", _TIMES[name], counts, times.total, pool=label)
        yield from families.values()


def _bound(end: float) -> str:
    return "+Inf" if end == math.inf else str(float(end))
