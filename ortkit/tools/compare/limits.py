"""The limits that B must keep to, and which of them it broke."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ortkit._util.text import format_names
from ortkit.errors import OptionsError
from ortkit.report.formats.compare import Accuracy, Comparison, Row
from ortkit.report.wording import format_cosine, format_error, format_interval
from ortkit.timing.ratio import Ratio


@dataclass(frozen=True)
class Limits:
    fail_above: float | None = None
    """How much longer B may take: 0.1 is 10%."""
    tolerance: float | None = None
    min_cosine: float | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise OptionsError(f"--tolerance must be a number from 0, not {self.tolerance:g}.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise OptionsError(f"--min-cosine must be from -1 to 1, not {self.min_cosine:g}.")

    @property
    def on_outputs(self) -> bool:
        return self.tolerance is not None or self.min_cosine is not None

    def is_too_slow(self, ratio: Ratio) -> bool:
        return self.fail_above is not None and (ratio.low or 0) > 1 + self.fail_above

    def is_in_doubt(self, ratio: Ratio) -> bool:
        """Whether the interval lies on both sides of `fail_above`."""
        if self.fail_above is None or self.is_too_slow(ratio):
            return False
        return ratio.high is None or ratio.high > 1 + self.fail_above

    def applied_to(self, comparison: Comparison) -> Comparison:
        rows, outputs = comparison.rows, comparison.outputs
        return replace(
            comparison,
            failures=(*self._slowdowns(rows), *filter(None, map(self._mismatch, outputs))),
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

    def _mismatch(self, output: Accuracy) -> str | None:
        if not self.on_outputs or output.agreement not in ("same", "differs"):
            return None
        which = f"Output {output.name!r} at {output.case}"
        if output.max_error is None:
            return f"{which} differs: {output.note}." if output.agreement == "differs" else None
        if self.tolerance is not None and output.max_error > self.tolerance:
            error = format_error(output.max_error)
            return f"{which} is off by {error}, which is beyond --tolerance {self.tolerance:g}."
        least, cosine = self.min_cosine, output.cosine
        if least is not None and cosine is not None and cosine < least:
            return f"{which} has a cosine of {format_cosine(cosine)}, below --min-cosine {least:g}."
        return None

    def _unchecked(self, comparison: Comparison) -> Iterator[str]:
        rows, outputs = comparison.rows, comparison.outputs
        if doubtful := [row.name for row in rows if self.is_in_doubt(row.ratio)]:
            where = doubtful[0] if len(doubtful) == 1 else f"{len(doubtful)} of {len(rows)} cases"
            yield (
                f"The timings cannot tell whether B keeps to {self._flag} ({where}), "
                f"which counts as a pass. {_how_to_narrow(comparison)}"
            )
        random = dict.fromkeys(each.name for each in outputs if each.agreement == "random")
        if random and self.on_outputs:
            yield f"No limit can be checked on a random output: {format_names(random)}."


def _how_to_narrow(comparison: Comparison) -> str:
    if not comparison.paired:
        return "Compare the models live for a narrower interval."
    if not comparison.complete:
        return "Let it finish for a narrower interval."
    if comparison.settings["iterations"] is not None:
        return "Raise --iterations, or drop it."
    return "The machine is too noisy, or B is too close to the limit."
