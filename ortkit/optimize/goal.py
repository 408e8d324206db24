"""What the user asks of `optimize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from ortkit._util.text import suggest
from ortkit.errors import OptionsError
from ortkit.measure.limits import Limits
from ortkit.measure.metric import Metric
from ortkit.rewrite.passes import Pass, all_passes

DEFAULT_BUDGET_S = 300


@dataclass(frozen=True)
class OptimizeGoal:
    precision: str
    limits: Limits
    budget_s: float
    metric: Metric | None = None
    keep_float: Sequence[str] = ()
    links: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        choices = ["auto", "float32", *(each.name for each in all_passes() if not each.is_exact)]
        if self.precision not in choices:
            advice = suggest(self.precision, choices)
            raise OptionsError(f"There is no --precision {self.precision!r}. {advice}")
        if not (isinstance(self.budget_s, Real) and 0 < self.budget_s < math.inf):
            raise OptionsError(
                f"--budget must be a number of seconds above 0, not {self.budget_s!r}."
            )

    def passes(self, *, has_samples: bool) -> list[Pass]:
        """Those that were asked for, in the order to try them."""
        for each in all_passes():
            if (
                each.name == self.precision
                and not each.is_exact
                and not has_samples
                and (each.calibrates or not self.metric)
            ):
                raise OptionsError(
                    f"--precision {self.precision} changes the model's answers, and needs real "
                    "samples. Give some with --inputs."
                )
        return [e for e in all_passes() if e.is_exact or self.precision in ("auto", e.name)]
