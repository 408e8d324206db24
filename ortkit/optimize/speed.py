"""Timing two versions of a model in turn, on the same requests."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from time import monotonic, perf_counter
from typing import Any

from ortkit.measure.race import Question, Race
from ortkit.report.formats.optimize import Speedup
from ortkit.session import Session
from ortkit.timing.ratio import Ratio
from ortkit.timing.rounds import settle

_Requests = Sequence[Mapping[str, Any]]

TOO_NOISY = "The timings are too noisy to be sure. Try again on an idle machine."

_QUESTION = Question(fewest_rounds=6, most_rounds=30, widest=1.15)
_PASS_SECONDS, _ROUND_SECONDS, _LEAST_SECONDS = 0.1, 0.05, 5
_FEWEST_PASSES, _MOST_PASSES, _ENOUGH_ROUNDS = 2, 100, 12
_DISTURBED, _IF_DISTURBED = 1.25, 4  # a round so many times the best gets so many times the passes
_MOST_RACES, _LEAST_GAIN, _FAR_SLOWER, _SHORTEST_SECONDS = 3, 1.05, 3, 1e-9
_WORTH_WAITING_FOR = 1.15  # a rough timing goes on to its last race only for such a gain


def measure(
    before: Session, after: Session, requests: _Requests, seconds: float, *, rough: bool = False
) -> Speedup:
    """Takes about `seconds`. If the answer is not steady by then, it takes more or longer rounds.

    With `rough`, each race is half as long, and a gain that is beyond doubt need not be steady.
    """
    pace, new_pace = (
        _Side(each, requests[:1]).time(2 * _FEWEST_PASSES) for each in (before, after)
    )
    question = replace(_QUESTION, drops_losers=new_pace > _FAR_SLOWER * pace)
    requests = requests[: math.ceil(_PASS_SECONDS / pace)]
    passes = min(max(_FEWEST_PASSES, int(_ROUND_SECONDS / pace / len(requests))), _MOST_PASSES)
    seconds = max(seconds, _LEAST_SECONDS) / (2 if rough else 1)
    sides = [_Side(session, requests) for session in (before, after)]
    for longer in (2**number for number in range(_MOST_RACES)):
        race = Race([partial(side.time, passes) for side in sides], lambda time: [time])
        race.run(question, monotonic() + seconds * longer)
        [ratio], (old, new) = race.ratios(), race.by_side()
        at_best = sides[1].best / sides[0].best
        agrees = 1 / _QUESTION.widest < ratio.value / at_best < _QUESTION.widest
        # Noise alone widens an interval, so that is no reason to time two equal sides for longer.
        least = _WORTH_WAITING_FOR if rough and longer > 1 else _LEAST_GAIN
        may_gain = 1 / min(ratio.high or ratio.value, at_best) > least
        is_clear = rough and 1 / max(ratio.high or ratio.value, at_best) > _LEAST_GAIN
        if not may_gain or is_clear or (agrees and _QUESTION.is_steady(ratio)):
            break
        if race.rounds >= _ENOUGH_ROUNDS:  # otherwise more rounds narrow the interval sooner
            passes *= 2
    low, high = 1 / (ratio.high or ratio.value), 1 / (ratio.low or ratio.value)
    return Speedup(1 / ratio.value, low, high, median(old) * 1e3, median(new) * 1e3)


def compound(first: Speedup | None, second: Speedup) -> Speedup:
    """One speed-up on top of another, if there is another."""
    if first is None:
        return second
    ends = first.low * second.low, first.high * second.high
    return Speedup(first.value * second.value, *ends, first.before_ms, second.after_ms)


def is_faster(speedup: Speedup) -> bool:
    """A gain too small for `compare` to call one is not worth a changed model."""
    return _as_ratio(speedup).verdict == "faster"


def beats(new: Speedup, old: Speedup | None) -> bool:
    """Whether one version is clearly faster than another. Both were timed against the original."""
    if old is None or not is_faster(new):
        return is_faster(new)
    gain = new.value / old.value
    margin = math.exp(math.hypot(math.log(new.value / new.low), math.log(old.high / old.value)))
    return is_faster(replace(new, value=gain, low=gain / margin, high=gain * margin))


def surest(again: Speedup, first: Speedup | None) -> Speedup:
    """The second timing of a version, unless it was too noisy to dispute a clear first one."""
    if first is None or is_marginal(first) or is_faster(again):
        return again
    return first if again.value > 1 and again.high >= first.low else again


def is_marginal(speedup: Speedup) -> bool:
    return speedup.low < _LEAST_GAIN


def is_slower(speedup: Speedup) -> bool:
    """Whether it is clearly slower, by more than a gain beneath another pass could repay."""
    return speedup.high * _LEAST_GAIN < 1


def is_unsteady(speedup: Speedup) -> bool:
    """Whether it may be a gain, of a size that the timings could not settle."""
    return speedup.value > _LEAST_GAIN and not _QUESTION.is_steady(_as_ratio(speedup))


def _as_ratio(speedup: Speedup) -> Ratio:
    return Ratio(1 / speedup.value, 1 / speedup.high, 1 / speedup.low)


class _Side:
    """Other work on the machine only ever adds time, so a request counts by its quickest run."""

    def __init__(self, session: Session, requests: _Requests) -> None:
        self._session, self._requests = session, requests
        self._quickest = [math.inf] * len(requests)

    @property
    def best(self) -> float:
        """Seconds for a request, at the quickest that each has ever been."""
        return max(fmean(self._quickest), _SHORTEST_SECONDS)

    def time(self, passes: int, _round: int = 0) -> float:
        """Seconds for a request. A round that was clearly disturbed takes more passes."""
        settle()
        quickest = [math.inf] * len(self._requests)
        for done in range(1, passes * _IF_DISTURBED + 1):
            for index, feeds in enumerate(self._requests):
                started = perf_counter()
                self._session.run(feeds)
                quickest[index] = min(quickest[index], perf_counter() - started)
            self._quickest = list(map(min, self._quickest, quickest))
            if done >= passes and fmean(quickest) <= _DISTURBED * self.best:
                break
        return max(fmean(quickest), _SHORTEST_SECONDS)
