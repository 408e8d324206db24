"""`server`: a pool under Poisson arrivals at each --rate, or else under --callers in turn."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from ortkit.bench.scenarios import Context, Outcome
from ortkit.bench.server.load import Load, poisson_arrivals
from ortkit.bench.server.verdict import judge

_CASE_SECONDS = 5
_FEWEST_REQUESTS, _MOST_REQUESTS = 10, 100_000
_WARMUP_SECONDS = 3
_CALLS_EACH = 3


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
    if rate:
        case = f"rate={rate:.15g}"
        load.send_on_schedule(poisson_arrivals(rate, count, random), callers, context.on_progress)
    else:
        case = f"callers={callers}"
        load.send_in_turn(callers, context.on_progress)
    return judge(context, case, rate, load, before)
