"""Timing two versions of a model in turn, on the same requests."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

from ortkit.report.formats.optimize import Speedup
from ortkit.session import Session
from ortkit.timing.alternation import Alternation
from ortkit.timing.ratio import FEWEST_ROUNDS, Ratio, paired_ratio
from ortkit.timing.rounds import settle

_ROUND_SECONDS, _LEAST_SECONDS = 0.06, 5
_USUAL_ROUNDS, _MOST_ROUNDS = 12, 60
_FAR_SLOWER = 1.5


def measure(
    before: Session, after: Session, requests: Sequence[Mapping[str, Any]], seconds: float
) -> Speedup:
    """Takes rounds until it is clear which is faster, or for about `seconds`."""
    deadline = perf_counter() + max(seconds, _LEAST_SECONDS)
    for session in (before, after):  # a provider may prepare for each new shape
        _time_calls(session, requests)
    calls = math.ceil(_ROUND_SECONDS / _time_calls(before, requests))

    def time_side(session: Session, number: int) -> float:
        chosen = [requests[(number * calls + offset) % len(requests)] for offset in range(calls)]
        settle()
        session.run(chosen[-1])  # wakes its threads
        return _time_calls(session, chosen)

    sides = Alternation(partial(time_side, session) for session in (before, after))
    while True:
        sides.run_round()
        old, new = sides.by_side()
        ratio = paired_ratio(old, new)
        is_late = sides.rounds >= _MOST_ROUNDS or perf_counter() > deadline
        if sides.rounds >= FEWEST_ROUNDS and (is_late or _is_clear(ratio, sides.rounds)):
            low, high = 1 / (ratio.high or ratio.value), 1 / (ratio.low or ratio.value)
            return Speedup(1 / ratio.value, low, high, median(old) * 1e3, median(new) * 1e3)


def is_faster(speedup: Speedup) -> bool:
    """A gain too small for `compare` to call one is not worth a changed model."""
    return Ratio(1 / speedup.value, 1 / speedup.high, 1 / speedup.low).verdict == "faster"


def _is_clear(ratio: Ratio, rounds: int) -> bool:
    if rounds < _USUAL_ROUNDS:
        return (ratio.low or 0) > _FAR_SLOWER
    return ratio.verdict != "inconclusive"


def _time_calls(session: Session, requests: Sequence[Mapping[str, Any]]) -> float:
    """Seconds for a call."""
    started = perf_counter()
    for feeds in requests:
        session.run(feeds)
    return (perf_counter() - started) / len(requests)
