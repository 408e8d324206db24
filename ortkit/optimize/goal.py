"""What the user asks of `optimize`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from ortkit._util.text import suggest
from ortkit.errors import OptionsError
from ortkit.measure.limits import Limits
from ortkit.measure.metric import Metric

DEFAULT_BUDGET_S = 300

_PASSES = {"auto": ("float16", "int8"), "float32": (), "float16": ("float16",), "int8": ("int8",)}


@dataclass(frozen=True)
class OptimizeGoal:
    precision: str
    limits: Limits
    budget_s: float
    metric: Metric | None = None
    keep_float: Sequence[str] = ()
    links: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if self.precision not in _PASSES:
            advice = suggest(self.precision, _PASSES)
            raise OptionsError(f"There is no --precision {self.precision!r}. {advice}")
        if not (isinstance(self.budget_s, Real) and 0 < self.budget_s < math.inf):
            raise OptionsError(
                f"--budget must be a number of seconds above 0, not {self.budget_s!r}."
            )

    def lower_precisions(self, *, has_samples: bool) -> Sequence[str]:
        """In the order to try them: the more precise first, so that it wins a tie."""
        if has_samples or self.precision in ("auto", "float32"):
            return _PASSES[self.precision]
        if self.metric and self.precision == "float16":  # which needs no calibration
            return _PASSES[self.precision]
        raise OptionsError(
            f"--precision {self.precision} changes the model's answers, and needs real samples. "
            "Give some with --inputs."
        )
