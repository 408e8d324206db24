"""The limits that B must keep to, and which of them it broke."""

from dataclasses import dataclass, replace
from math import inf

from ortkit.measure.judge import Standard
from ortkit.measure.limits import Limits
from ortkit.report.formats.compare import Comparison
from ortkit.report.wording import format_interval
from ortkit.timing.ratio import Ratio


@dataclass(frozen=True)
class PassCriteria:
    fail_above: float | None = None
    """How much longer B may take: 0.1 is 10%."""
    tolerance: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None
    min_kept: float | None = None

    def __post_init__(self) -> None:
        self.standard(has_metric=False)  # which refuses a limit that is out of range

    def standard(self, *, has_metric: bool) -> Standard:
        """What is asked of the outputs. --min-kept is for the metric, or else for the defaults."""
        min_kept = None if has_metric else self.min_kept
        given = Limits(self.tolerance, self.min_cosine, self.min_agreement, min_kept)
        return Standard(given, has_defaults=min_kept is not None)

    def applied_to(self, comparison: Comparison) -> Comparison:
        """With the verdict of `fail_above`. The outputs have been judged already."""
        if self.fail_above is None:
            return comparison
        flag, bar = f"--fail-above {100 * self.fail_above:g}%", 1 + self.fail_above
        rows, warnings = comparison.rows, comparison.warnings
        slowdowns = [
            f"{row.name}: B takes {row.ratio.value:.2f} times as long as A "
            f"({format_interval(row.ratio)}), which is beyond {flag}."
            for row in rows
            if (row.ratio.low or 0) > bar
        ]
        if doubtful := [row.name for row in rows if _may_be_at(row.ratio, bar)]:
            where = doubtful[0] if len(doubtful) == 1 else f"{len(doubtful)} of {len(rows)} cases"
            warnings += (
                f"The timings cannot tell whether B keeps to {flag} ({where}), "
                f"which counts as a pass. {_how_to_narrow(comparison)}",
            )
        return replace(comparison, failures=(*slowdowns, *comparison.failures), warnings=warnings)


def _may_be_at(ratio: Ratio, bar: float) -> bool:
    return (ratio.low or 0) <= bar < (ratio.high or inf)


def _how_to_narrow(comparison: Comparison) -> str:
    if not comparison.paired:
        return "Compare the models live for a narrower interval."
    if not comparison.complete:
        return "Let it finish for a narrower interval."
    if comparison.settings["iterations"] is not None:
        return "Raise --iterations, or drop it."
    return "The machine is too noisy, or B is too close to the limit."
