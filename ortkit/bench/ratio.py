"""How two sides' times compare, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["faster", "slower", "same", "inconclusive"]

CONFIDENCE = 0.95
SAME_WITHIN = 0.03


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
    """From one time for each side in each round, the rounds having been taken in turn."""
    logs = [math.log(second / first) for first, second in zip(a, b, strict=True)]
    middle = fmean(logs)
    if len(logs) < 3:
        return Ratio(math.exp(middle), None, None)
    z, freedom = NormalDist().inv_cdf((1 + confidence) / 2), len(logs) - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    margin = t * stdev(logs) / math.sqrt(len(logs))
    return Ratio(math.exp(middle), math.exp(middle - margin), math.exp(middle + margin))
