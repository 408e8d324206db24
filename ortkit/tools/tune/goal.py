"""What to tune for, and what may be given up for it."""

import math
import statistics
from dataclasses import dataclass
from typing import get_args

from ortkit._util.text import suggest
from ortkit.accuracy.tolerance import LOWER_PRECISION, ROUNDING, ShareOfLargest
from ortkit.bench.settings import MOST_CALLERS, check_count
from ortkit.errors import OptionsError
from ortkit.measure.judge import Standard
from ortkit.report.formats.tune import Objective, Timings
from ortkit.timing.rounds import Round

DEFAULT_BUDGET_SECONDS = 60.0
LONGEST_BUDGET_SECONDS = 86_400
_HEADROOM = 0.8  # a p99 wanders, so aim below its limit


@dataclass(frozen=True, kw_only=True)
class Goal:
    objective: Objective = "latency"
    budget_s: float = DEFAULT_BUDGET_SECONDS
    max_p99_ms: float | None = None
    callers: int | None = None
    tolerance: float | None = None
    lower_precision: bool = False
    fix_dims: bool = False

    def __post_init__(self) -> None:
        if self.objective not in get_args(Objective):
            advice = suggest(self.objective, get_args(Objective))
            raise OptionsError(f"--objective cannot be {self.objective!r}. {advice}")
        if not 0 < self.budget_s <= LONGEST_BUDGET_SECONDS:
            raise OptionsError(
                f"--budget must be above 0 and at most {LONGEST_BUDGET_SECONDS:,} seconds, "
                f"not {self.budget_s:g}."
            )
        if self.max_p99_ms is not None and not 0 < self.max_p99_ms < math.inf:
            raise OptionsError(f"--max-p99-ms must be a number above 0, not {self.max_p99_ms:g}.")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise OptionsError(f"--tolerance must be from 0 to under 1, not {self.tolerance:g}.")
        check_count("--callers", self.callers, 1, MOST_CALLERS)

    @property
    def standard(self) -> Standard:
        """Half precision also gets the default limits, since an offset can hide its errors."""
        if self.tolerance is not None:
            return Standard(is_exact=True, rounding=ShareOfLargest(self.tolerance))
        rounding = LOWER_PRECISION if self.lower_precision else ROUNDING
        return Standard(has_defaults=self.lower_precision, is_exact=True, rounding=rounding)

    @property
    def serves_many(self) -> bool:
        return self.callers > 1 if self.callers else self.objective == "throughput"

    @property
    def may_reduce_callers(self) -> bool:
        """Callers queue behind each other, so fewer of them means a lower p99."""
        return self.max_p99_ms is not None and self.callers is None

    def fitting_callers(self, timings: Timings) -> int:
        """How many callers keep the p99 safely under its limit, if it grows in step with them."""
        assert self.max_p99_ms is not None
        return max(1, int(timings.callers * _HEADROOM * self.max_p99_ms / timings.p99_ms))

    def cost(self, round_: Round, *, one_shape: bool) -> float:
        """What the search minimises, in milliseconds per request."""
        if self.objective == "throughput":
            return round_.wall_ms_per_call
        # The median of several shapes would speak only for the middle one.
        return round_.median_ms if one_shape else statistics.fmean(round_.samples_ms)

    def allows(self, timings: Timings) -> bool:
        return self.max_p99_ms is None or timings.p99_ms <= self.max_p99_ms
