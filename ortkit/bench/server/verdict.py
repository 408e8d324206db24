"""What a load says about a pool, and how far to trust it."""

from collections import Counter
from typing import Any

import numpy as np

from ortkit import PoolStats
from ortkit.bench.scenarios import Context, Finding, Outcome
from ortkit.bench.server.load import Load, Times

_BACKLOG_GROWTH = 0.05  # milliseconds of added waiting for each millisecond of arrivals
_FEWEST_FOR_A_TREND = 8
_LATE_MS, _LATE_SHARE = 1, 0.1  # a mean lag above both is more than a timer's own error


def judge(
    context: Context, case: str, rate: float | None, load: Load, before: PoolStats
) -> Outcome:
    served = ~np.isnan(load.answered)
    due, answered = load.due[served], load.answered[served]
    latency, lag = answered - due, load.sent - load.due
    queue, compute = load.queue[served], load.compute[served]
    wall_ms = max(float(answered.max()), 1000 * len(served) / rate if rate else 0)
    results = [
        context.record(case, samples.tolist(), wall_ms, path=path)
        for path, samples in (("end_to_end", latency), ("queue", queue), ("compute", compute))
    ]
    rejected = int(np.sum(~served))
    pool_kept_up = not rejected and not is_growing(due, queue + compute)
    sender_kept_up = not is_growing(load.due, lag)
    values = {
        "case": case,
        "rate": rate,
        "sent": len(served),
        "rejected": rejected,
        "sent_per_s": 1000 * len(served) / float(load.sent.max()),
        "answered_per_s": results[0].items_per_s,
        "sustained": _sustained(pool_kept_up, sender_kept_up) if rate else None,
        "mean_lag_ms": float(lag[served].mean()),
        "mean_queue_ms": results[1].mean_ms,
        "mean_compute_ms": results[2].mean_ms,
        **_batches(before, context.pool.stats()),
    }
    summary = f"{case}: {_verdict(values)} {_split(values, results[0].mean_ms)}"
    warnings = [_lateness(case, lag, results[0].mean_ms)] if rate else []
    return Outcome(
        results, [Finding("server", summary, values)], warnings=[*filter(None, warnings)]
    )


def is_growing(due: Times, delays: Times) -> bool:
    """Whether the last quarter of the requests waited clearly longer than the first."""
    if len(due) < _FEWEST_FOR_A_TREND:
        return False
    quarter = len(due) // 4
    first, last = np.median(delays[:quarter]), np.median(delays[-quarter:])
    between = np.median(due[-quarter:]) - np.median(due[:quarter])
    return bool(last - first > max(first, _LATE_MS, _BACKLOG_GROWTH * between))


def _sustained(pool_kept_up: bool, sender_kept_up: bool) -> bool | None:
    """A pool that was never offered the rate has not shown that it can take it."""
    return None if pool_kept_up and not sender_kept_up else pool_kept_up


def _batches(before: PoolStats, after: PoolStats) -> dict[str, Any]:
    sizes = Counter(after.batch_sizes) - Counter(before.batch_sizes)
    cells = after.cells - before.cells
    return {
        "mean_batch": sum(size * runs for size, runs in sizes.items()) / max(1, sizes.total()),
        "batch_sizes": dict(sorted(sizes.items())),
        "padding_waste": (after.padded_cells - before.padded_cells) / max(1, cells),
        "solo_reason": after.solo_reason,
    }


def _verdict(values: dict[str, Any]) -> str:
    answered = f"answered {values['answered_per_s']:,.1f} requests a second"
    if values["rejected"]:
        return (
            f"NOT sustained. The queue filled, and the pool refused {values['rejected']:,} of "
            f"{values['sent']:,} requests, which the latencies leave out. It {answered}."
        )
    if values["rate"] is None:
        return f"The pool {answered}."
    if values["sustained"] is None:
        return (
            f"NOT tested. Only {values['sent_per_s']:,.1f} requests a second could be sent from "
            f"this process, and the pool {answered}."
        )
    if not values["sustained"]:
        return f"NOT sustained. The pool {answered}, and its backlog grew throughout the run."
    return f"Sustained. The pool {answered}."


def _split(values: dict[str, Any], mean_ms: float) -> str:
    text = (
        f"Of a mean {mean_ms:,.2f} ms, {values['mean_queue_ms']:,.2f} was queueing and "
        f"{values['mean_compute_ms']:,.2f} compute."
    )
    if values["mean_batch"] > 1:
        text += f" A run had {values['mean_batch']:.1f} rows"
        text += f", {values['padding_waste']:.0%} padding." if values["padding_waste"] else "."
    return text


def _lateness(case: str, lag: Times, mean_ms: float) -> str | None:
    if lag.mean() <= max(_LATE_MS, _LATE_SHARE * mean_ms):
        return None
    return (
        f"At {case}, requests were sent {lag.mean():,.1f} ms late on average and up to "
        f"{lag.max():,.1f} ms, which the latencies include. The sender shares this process's "
        "cores and interpreter with the pool."
    )
