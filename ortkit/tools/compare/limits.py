"""The limits that B must keep to, and which of them it broke."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ortkit.measure.judge import Standard
from ortkit.measure.limits import Limits
from ortkit.report.formats.compare import Comparison, Row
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

    def is_too_slow(self, ratio: Ratio) -> bool:
        return self.fail_above is not None and (ratio.low or 0) > 1 + self.fail_above

    def is_in_doubt(self, ratio: Ratio) -> bool:
        """Whether the interval lies on both sides of `fail_above`."""
        if self.fail_above is None or self.is_too_slow(ratio):
            return False
        return ratio.high is None or ratio.high > 1 + self.fail_above

    def applied_to(self, comparison: Comparison) -> Comparison:
        """With the verdict of `fail_above`. The outputs have been judged already."""
        return replace(
            comparison,
            failures=(*self._slowdowns(comparison.rows), *comparison.failures),
            warnings=(*comparison.warnings, *self._unchecked(comparison)),
        )

    @property
    def _flag(self) -> str:
        return f"--fail-above {100 * (self.fail_above or 0):g}%"

    def _slowdowns(self, rows: Sequence[Row]) -> Iterator[str]:
        for row in rows:
            if self.is_too_slow(row.ratio):
                yield (
                    f"{row.name}: B takes {row.ratio.value:.2f} times as long as A "
                    f"({format_interval(row.ratio)}), which is beyond {self._flag}."
                )

    def _unchecked(self, comparison: Comparison) -> Iterator[str]:
        rows = comparison.rows
        if doubtful := [row.name for row in rows if self.is_in_doubt(row.ratio)]:
            where = doubtful[0] if len(doubtful) == 1 else f"{len(doubtful)} of {len(rows)} cases"
            yield (
                f"The timings cannot tell whether B keeps to {self._flag} ({where}), "
                f"which counts as a pass. {_how_to_narrow(comparison)}"
            )


def _how_to_narrow(comparison: Comparison) -> str:
    if not comparison.paired:
        return "Compare the models live for a narrower interval."
    if not comparison.complete:
        return "Let it finish for a narrower interval."
    if comparison.settings["iterations"] is not None:
        return "Raise --iterations, or drop it."
    return "The machine is too noisy, or B is too close to the limit."
