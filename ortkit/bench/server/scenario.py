"""`server`: a pool under Poisson arrivals at each --rate, or else under --callers in turn."""

from collections import Counter
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ortkit import PoolStats
from ortkit.bench.scenarios import Context, Finding, Outcome
from ortkit.bench.server.load import Load, Times, poisson_arrivals

_CASE_SECONDS = 5
_FEWEST_REQUESTS, _MOST_REQUESTS = 10, 100_000
_WARMUP_SECONDS = 3
_CALLS_EACH = 3

_BACKLOG_GROWTH = 0.05  # milliseconds of added waiting for each millisecond of arrivals
_FEWEST_FOR_A_TREND = 8
_SHARE_OF_RATE = 0.9  # below 1, since the wall time runs on until the last answer
_LATE_MS, _LATE_SHARE = 1, 0.1  # a mean lag above both is more than a timer's own error


def run_server(context: Context) -> Outcome:
    requests = context.requests()
    pace = _warm_up(context, requests)
    outcomes = [_serve(context, requests, rate, pace) for rate in context.settings.rates or [None]]
    warnings = [warning for outcome in outcomes for warning in outcome.warnings]
    if reason := context.pool.stats().solo_reason:
        warnings.append(f"The pool stopped merging requests: {reason.rstrip('.')}.")
    return Outcome(
        [result for outcome in outcomes for result in outcome.results],
        [finding for outcome in outcomes for finding in outcome.findings],
        warnings=warnings,
    )


def _warm_up(context: Context, requests: Sequence[Mapping[str, Any]]) -> float:
    """Sends requests as fast as the pool takes them, which lets it check its first merged runs.

    Returns the requests answered each second, or 0 if none was sent.
    """
    asked, start = context.settings.warmup, perf_counter()
    burst = (
        requests[index % len(requests)]
        for index in range(len(requests) if asked is None else asked)
        if asked is not None or perf_counter() - start < _WARMUP_SECONDS
    )
    return sum(1 for _ in context.pool.map(burst)) / (perf_counter() - start)


def _serve(
    context: Context, requests: Sequence[Mapping[str, Any]], rate: float | None, pace: float
) -> Outcome:
    callers, random = context.callers, np.random.default_rng(context.seed)
    fewest = _FEWEST_REQUESTS if rate else max(_FEWEST_REQUESTS, _CALLS_EACH * callers)
    by_the_clock = round(min((rate or pace) * _CASE_SECONDS, _MOST_REQUESTS))
    count = context.settings.iterations or max(fewest, by_the_clock)
    order = random.permutation(np.resize(np.arange(len(requests)), count))
    load = Load(context.pool, [requests[index] for index in order])

    before = context.pool.stats()
    load.send(poisson_arrivals(rate, count, random) if rate else None, callers, context.on_progress)
    return _judge(context, rate, load, before)


def _judge(context: Context, rate: float | None, load: Load, before: PoolStats) -> Outcome:
    case = f"rate={rate:.15g}" if rate else f"callers={context.callers}"
    served = load.served
    lag = load.sent - load.due
    wall_ms = max(float(load.answered[served].max()), 1000 * len(served) / rate if rate else 0)
    paths = {"end_to_end": load.answered - load.due, "queue": load.queue, "compute": load.compute}
    whole, queue, compute = (
        context.record(case, times[served].tolist(), wall_ms, path=path)
        for path, times in paths.items()
    )
    sustained, verdict = _verdict(load, rate, whole.items_per_s)
    values = {
        "case": case,
        "rate": rate,
        "sustained": sustained,
        "sent": len(served),
        "rejected": int(np.sum(~served)),
        "sent_per_s": _sent_per_s(load),
        "answered_per_s": whole.items_per_s,
        "mean_lag_ms": float(lag[served].mean()),
        "mean_queue_ms": queue.mean_ms,
        "mean_compute_ms": compute.mean_ms,
        **_batches(before, context.pool.stats()),
    }
    summary = f"{case}: {verdict}{_figures(values, whole.mean_ms)}"
    lateness = _lateness(case, lag, whole.mean_ms)
    finding = Finding("server", summary, values)
    return Outcome([whole, queue, compute], [finding], warnings=[lateness] if lateness else [])


def is_growing(due: Times, delays: Times) -> bool:
    """Whether the last quarter of the requests waited clearly longer than the first."""
    if len(due) < _FEWEST_FOR_A_TREND:
        return False
    quarter = len(due) // 4
    first, last = np.median(delays[:quarter]), np.median(delays[-quarter:])
    between = np.median(due[-quarter:]) - np.median(due[:quarter])
    return bool(last - first > max(first, _LATE_MS, _BACKLOG_GROWTH * between))


def _verdict(load: Load, rate: float | None, answered_per_s: float) -> tuple[bool | None, str]:
    """Whether the pool sustained the rate, or None if this load cannot tell; and that in words."""
    sent, rejected = len(load.sent), np.sum(~load.served)
    refusals = f"The pool refused {rejected:,} of {sent:,} requests, which the times leave out. "
    if rate is None:
        return None, refusals if rejected else ""
    if rejected:
        return False, f"NOT sustained. {refusals}"
    if is_growing(load.due, load.queue + load.compute):
        return False, "NOT sustained: the backlog kept growing. "
    if is_growing(load.due, load.sent - load.due):
        return None, f"NOT tested: only {_sent_per_s(load):,.1f} a second could be sent. "
    if sent < _FEWEST_FOR_A_TREND or answered_per_s < _SHARE_OF_RATE * rate:
        return None, "NOT tested: the run was too short to tell. Raise --iterations. "
    return True, "Sustained. "


def _sent_per_s(load: Load) -> float:
    return 1000 * len(load.sent) / float(load.sent.max())


def _batches(before: PoolStats, after: PoolStats) -> dict[str, Any]:
    sizes = Counter(after.batch_sizes) - Counter(before.batch_sizes)
    cells = after.cells - before.cells
    return {
        "mean_batch": sum(size * runs for size, runs in sizes.items()) / max(1, sizes.total()),
        "batch_sizes": dict(sorted(sizes.items())),
        "padding_waste": (after.padded_cells - before.padded_cells) / max(1, cells),
        "solo_reason": after.solo_reason,
    }


def _figures(values: dict[str, Any], mean_ms: float) -> str:
    text = (
        f"The pool answered {values['answered_per_s']:,.1f} requests a second. "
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
