"""How two models' outputs differ over many samples, in constant memory, and whether that passes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortkit.accuracy import classes, metrics
from ortkit.accuracy.distance import Distance, distance
from ortkit.accuracy.tolerance import ROUNDING, Tolerance
from ortkit.errors import OptionsError
from ortkit.memory.dtypes import Array

WORST_KEPT = 3


@dataclass(frozen=True)
class SampleDistance:
    """How one output of one sample differs."""

    label: str
    cosine: float | None = None
    max_error: float | None = None
    top_changed: bool = False
    note: str = ""


@dataclass
class OutputSummary:
    """One output over the samples so far. A figure that cannot be measured is None.

    One number has no direction. So a lone label has a cosine of 1 or 0, and an output of one
    number a sample has a single cosine, taken across the samples.
    """

    name: str
    samples: int = 0
    differing: int = 0
    """How many samples differ by more than rounding."""
    max_error: float | None = None
    max_error_at: str = ""
    worst_cosine_at: str = ""
    """The sample with the worst cosine. Empty if the cosine is taken across the samples."""
    is_labels: bool = False
    mismatch: SampleDistance | None = None
    """The first sample that differs in a way that no number tells, as in its shape or by a NaN."""
    worst: list[SampleDistance] = field(default_factory=list)
    """The few samples that differ most: changed classes first, then by cosine, then by error."""
    note: str = ""
    """What else was seen: in the worst sample, or in the first that had anything to note."""

    def __post_init__(self) -> None:
        self._cosines, self._agreements, self._scores = _Mean(), _Mean(), _Mean()
        self._products = np.zeros(3)  # of lone numbers: the sums of a*b, a*a and b*b

    @property
    def mean_cosine(self) -> float | None:
        return self._cosines.value if self._cosines.count else self._cosine_across()

    @property
    def worst_cosine(self) -> float | None:
        return self._cosines.least if self._cosines.count else self._cosine_across()

    @property
    def top_agreement(self) -> float | None:
        """The share of samples whose top class or label is unchanged.

        A sample that has many, such as one for each token, counts by the share that are. It is
        measured for any output that could be scores: see `has_classes`.
        """
        return self._agreements.value

    @property
    def is_class_scores(self) -> bool:
        return (self._scores.value or 0) > 0.5

    @property
    def has_classes(self) -> bool:
        return self.is_labels or self.is_class_scores

    def add(
        self,
        label: str,
        expected: Any,
        actual: Any,
        tolerance: Tolerance = ROUNDING,
        real: Array | None = None,
    ) -> None:
        """`real` has the output's shape, and is false at padding, which is left out."""
        pair = (expected, actual) if real is None else (expected[real], actual[real])
        found = distance(*pair, tolerance)
        a, b = classes.as_array(expected), classes.as_array(actual)
        cosine, changed, is_measured = found.cosine, False, found.max_error is not None
        if a is not None and b is not None and a.shape == b.shape and a.size:
            changed = self._add_classes(a, b, real)
            is_measured |= metrics.is_text(a) and metrics.is_text(b)
            if a.size == 1:
                cosine = self._add_lone(a, b, found)
        sample = SampleDistance(label, cosine, found.max_error, changed, found.note)
        self.samples += 1
        if cosine is not None:
            if cosine < self._cosines.least:
                self.worst_cosine_at = label
            self._cosines.add(cosine)
        if found.max_error is not None and (self.max_error or 0) <= found.max_error:
            self.max_error, self.max_error_at = found.max_error, label
        if not found.same or changed:
            self.differing += 1
            self.mismatch = self.mismatch or (None if is_measured else sample)
            self.worst = sorted([*self.worst, sample], key=_badness)[:WORST_KEPT]
        shown = self.mismatch or next(iter(self.worst), None)
        self.note = shown.note if shown else self.note or found.note

    def _add_classes(self, a: Array, b: Array, real: Array | None) -> bool:
        """Returns whether the top class of an output that looks like classes has changed."""
        self.is_labels = classes.is_labels(a)
        self._scores.add(classes.looks_like_scores(self.name, a))
        kept = classes.unchanged(self.name, a, b, real)
        if kept is None or not kept.size:
            return False
        self._agreements.add(float(kept.mean()))
        return (self.has_classes or a.size == 1) and not kept.all()

    def _add_lone(self, a: Array, b: Array, found: Distance) -> float | None:
        if self.is_labels:
            return float(found.same)
        if found.max_error is not None:
            first, second = float(a.item()), float(b.item())
            self._products += first * second, first * first, second * second
        return None

    def _cosine_across(self) -> float | None:
        product, first, second = map(float, self._products)
        if not (first and second):
            return 0.0 if first or second else None
        return max(-1.0, min(1.0, product / math.sqrt(first) / math.sqrt(second)))


@dataclass
class Summary:
    """Every output over the samples so far. `tolerance` says what counts as only rounding."""

    tolerance: Tolerance = ROUNDING
    outputs: dict[str, OutputSummary] = field(default_factory=dict)
    samples: int = 0

    def add(self, label: str, expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
        self.samples += 1
        for name, value in expected.items():
            self.output(name).add(label, value, actual.get(name), self.tolerance)

    def output(self, name: str) -> OutputSummary:
        if name not in self.outputs:
            self.outputs[name] = OutputSummary(name)
        return self.outputs[name]

    def classified(self) -> list[OutputSummary]:
        """The outputs that look like classes, or if none does, all that could be scores."""
        measured = [each for each in self.outputs.values() if each.top_agreement is not None]
        return [each for each in measured if each.has_classes] or measured


@dataclass(frozen=True)
class Thresholds:
    """--tolerance, --min-cosine and --min-agreement. None sets no limit."""

    tolerance: float | None = None
    min_cosine: float | None = None
    min_agreement: float | None = None

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise OptionsError(f"--tolerance must be a number from 0, not {self.tolerance:g}.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise OptionsError(f"--min-cosine must be from -1 to 1, not {self.min_cosine:g}.")
        if self.min_agreement is not None and not 0 <= self.min_agreement <= 1:
            raise OptionsError(
                f"--min-agreement is a share from 0 to 1, such as 0.99, not {self.min_agreement:g}."
            )

    def __bool__(self) -> bool:
        return (self.tolerance, self.min_cosine, self.min_agreement) != (None, None, None)

    def failures(self, summary: Summary) -> list[str]:
        """A sentence for each limit that an output breaks."""
        classified = {each.name for each in summary.classified()}
        return [
            f"Output {name!r} {failure}."
            for name, output in summary.outputs.items()
            for failure in self.broken_by(output, has_classes=name in classified)
        ]

    def broken_by(self, output: OutputSummary, *, has_classes: bool) -> Iterator[str]:
        """Phrases such as "is off by 2 at line 7, beyond --tolerance 1"."""
        if not self:
            return
        if output.mismatch:
            yield f"differs at {output.mismatch.label}: {output.mismatch.note}"
            return
        least, agreement = self.min_agreement, output.top_agreement
        if least is not None and has_classes and agreement is not None:
            if agreement < least - 1e-12:  # 99 of 100 must pass 0.99
                what = "label" if output.is_labels else "top class"
                yield (
                    f"keeps its {what} in {format_share(agreement)} of the samples, "
                    f"below --min-agreement {least:g}"
                )
            if output.is_labels:
                return  # the user has said how many may change
        if output.is_labels and output.max_error is None and output.worst:  # text has no error
            yield f"differs at {output.worst[0].label}: {output.worst[0].note}"
            return
        error, cosine = output.max_error, output.worst_cosine
        if self.tolerance is not None and error is not None and error > self.tolerance:
            where = output.max_error_at
            yield f"is off by {error:.3g} at {where}, beyond --tolerance {self.tolerance:g}"
        if self.min_cosine is not None and cosine is not None and cosine < self.min_cosine:
            where = f" at {output.worst_cosine_at}" if output.worst_cosine_at else ""
            yield (
                f"has a cosine of {format_cosine(cosine)}{where}, "
                f"below --min-cosine {self.min_cosine:g}"
            )


def format_cosine(cosine: float) -> str:
    """Rounded down, so that one below a limit never reads as the limit."""
    return f"{math.floor(round(cosine * 1e6, 4)) / 1e6:.6f}"


def format_share(share: float) -> str:
    """A percentage, rounded down for the same reason."""
    return f"{math.floor(round(share * 1e3, 4)) / 10:g}%"


class _Mean:
    def __init__(self) -> None:
        self.count, self.least, self._total = 0, math.inf, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self._total += value
        self.least = min(self.least, value)

    @property
    def value(self) -> float | None:
        return self._total / self.count if self.count else None


def _badness(sample: SampleDistance) -> tuple[bool, bool, float, float]:
    cosine = 1 if sample.cosine is None else sample.cosine
    return sample.max_error is not None, not sample.top_changed, cosine, -(sample.max_error or 0)
