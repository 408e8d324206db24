"""How two sides' times compare, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Verdict: TypeAlias = Literal["faster", "slower", "same", "inconclusive"]

CONFIDENCE = 0.95
SAME_WITHIN = 0.03
FEWEST_ROUNDS = 3
"""With fewer there is no interval."""

_TRIMMED_SHARE = 0.2  # at each end
_MOST_STRETCHES = 20
_SHORTEST_TIME = 1e-9  # a coarse clock can read zero
_ANGLES = 20_001

_Logs: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Ratio:
    """B's time over A's, with its confidence interval. None is an end that is not known."""

    value: float
    low: float | None
    high: float | None

    @property
    def verdict(self) -> Verdict:
        if self.low is None or self.high is None:
            return "inconclusive"
        if self.low >= 1 / (1 + SAME_WITHIN) and self.high <= 1 + SAME_WITHIN:
            return "same"
        if self.low > 1:
            return "slower"
        return "faster" if self.high < 1 else "inconclusive"


def paired_ratio(a: Sequence[float], b: Sequence[float], confidence: float = CONFIDENCE) -> Ratio:
    """From one time for each side in each round, the rounds having been taken in turn.

    Drift that slows both sides cancels within a round. The mean is trimmed, so that a round in
    which something else took the machine counts for little (Tukey and McLaughlin's interval).
    """
    logs = np.array([second - first for first, second in zip(_logs(a), _logs(b), strict=True)])
    kept = _trimmed(logs)
    if len(logs) < FEWEST_ROUNDS:
        return Ratio(math.exp(kept.mean()), None, None)
    # The ratio itself may drift, and then neighbouring rounds are not independent. Stretches are.
    parts = np.array_split(np.clip(logs, kept[0], kept[-1]), min(len(logs), _MOST_STRETCHES))
    spread = np.std([part.mean() for part in parts], ddof=1)
    error = spread / math.sqrt(len(parts)) * len(logs) / len(kept)
    return _around(kept.mean(), error, min(len(parts), len(kept)) - 1, confidence)


def unpaired_ratio(a: Sequence[float], b: Sequence[float], confidence: float = CONFIDENCE) -> Ratio:
    """From the rounds of two separate runs.

    Nothing shows how far the machine drifted between them, so each run is taken to be as far off
    as one of its rounds is. More rounds therefore do not narrow the interval.
    """
    first, second = _logs(a), _logs(b)
    middle = _trimmed(second).mean() - _trimmed(first).mean()
    if min(len(a), len(b)) < FEWEST_ROUNDS:
        return Ratio(math.exp(middle), None, None)
    error = math.hypot(_spread(first), _spread(second))
    return _around(middle, error, len(_trimmed(first)) + len(_trimmed(second)) - 2, confidence)


def shared_among(cases: int, confidence: float = CONFIDENCE) -> float:
    """The confidence that each of several intervals needs, for all to hold at `confidence`."""
    return 1 - (1 - confidence) / max(1, cases)


def _logs(times: Sequence[float]) -> _Logs:
    return np.log(np.maximum(np.array(times, np.float64), _SHORTEST_TIME), dtype=np.float64)


def _trimmed(logs: _Logs) -> _Logs:
    cut = int(len(logs) * _TRIMMED_SHARE)
    return np.sort(logs)[cut : len(logs) - cut]


def _spread(logs: _Logs) -> float:
    """A standard deviation that a few wild rounds do not move."""
    kept = _trimmed(logs)
    return float(np.clip(logs, kept[0], kept[-1]).std(ddof=1)) * len(logs) / len(kept)


def _around(middle: float, error: float, freedom: int, confidence: float) -> Ratio:
    margin = _students_t(freedom, confidence) * error
    with np.errstate(over="ignore"):
        value, low, high = np.exp([middle, middle - margin, middle + margin]).tolist()
    return Ratio(value, low, high if math.isfinite(high) else None)


@cache
def _students_t(freedom: int, confidence: float) -> float:
    """The two-sided quantile. With t = sqrt(n) tan(x), the density of x is cos(x) ** (n - 1)."""
    angles = np.linspace(0, math.pi / 2, _ANGLES)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1)
    within = np.cumsum(density) / density.sum()
    return math.sqrt(freedom) * math.tan(np.interp(confidence, within, angles[1:]))
