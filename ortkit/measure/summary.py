"""How another version's outputs differ from the original's over samples, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ortkit.accuracy import metrics
from ortkit.accuracy.tolerance import Tolerance
from ortkit.measure import ctc
from ortkit.measure.distance import Distance, distance
from ortkit.measure.estimates import Kept, Largest, Share
from ortkit.measure.outputs import Decisions, Output, counted
from ortkit.measure.spread import ChannelErrors
from ortkit.memory.dtypes import Array
from ortkit.samples.padding import Padding

WORST_KEPT = 3


@dataclass(frozen=True)
class SampleDistance:
    """How one output of one sample differs."""

    label: str
    cosine: float | None = None
    max_error: float | None = None
    top_changed: bool = False
    note: str = ""


class OutputSummary:
    """One output over the samples so far. A figure that cannot be measured is None."""

    def __init__(self, output: Output) -> None:
        self.output, self.name = output, output.name
        self.samples = self.differing = self.values = self.padded = 0
        self.error, self.position = Largest(), Largest()
        self.share_of_largest = Largest()
        """The largest error of each sample, over its largest value."""
        self.cosine_gap = Largest()
        """1 less the cosine of each sample."""
        self.agreement, self.agreement_away = Share(), Share()
        """The share of top classes or labels that are unchanged, and the same away from the
        commonest class. They are measured for any output that could be scores."""
        self.kept, self.kept_away = Kept(), Kept()
        self.mismatch: SampleDistance | None = None
        """The first sample that differs in a way that no number tells, as in its shape."""
        self.worst: list[SampleDistance] = []
        """The few samples that differ most: changed classes first, then by cosine and error."""
        self.note = ""
        """What else was seen: in the worst sample, or in the first that had anything to note."""
        self._cosines, self._numbers = Share(), _CosineAboutTheMean()
        self._squares: Array | None = None
        self._count = np.zeros(())

    @property
    def cosine_across(self) -> float | None:
        """One number has no direction, so an output of one number a row has a single cosine."""
        return self._numbers.value

    @property
    def worst_cosine(self) -> float | None:
        own = None if self.cosine_gap.value is None else 1 - self.cosine_gap.value
        return min((c for c in (own, self.cosine_across) if c is not None), default=None)

    @property
    def mean_cosine(self) -> float | None:
        return self._cosines.value if self.cosine_across is None else self.cosine_across

    @property
    def channels(self) -> ChannelErrors | None:
        if self._squares is None or self.output.spread is None:
            return None
        return self.output.spread.channel_errors(self._squares, self._count, self.output.axis)

    def add(
        self,
        label: str,
        expected: Any,
        actual: Any,
        tolerance: Tolerance,
        padding: Sequence[Padding],
        scored: Decisions | None,
    ) -> Decisions | None:
        """`scored` are the decisions of the model's class scores. Returns this output's."""
        is_alike = getattr(actual, "shape", None) == getattr(expected, "shape", ())
        real = self.output.real(expected, padding) if is_alike else None
        pair = (expected, actual) if real is None else (expected[real], actual[real])
        found, decisions = distance(*pair, tolerance), None
        cosine, is_measured = found.cosine, found.max_error is not None
        if is_measured or (is_alike and metrics.is_text(expected) and metrics.is_text(actual)):
            a, b = self.output.as_array(expected), self.output.as_array(actual)
            is_measured, decisions = True, self.output.decisions(a, b, real) if a.size else None
            cosine = self._add_values(label, a, b, real, found)
        changed = decisions is not None and self._add_decisions(decisions, scored)
        self.samples += 1
        self.values += getattr(expected, "size", 0)
        self.padded += 0 if real is None else int((~real).sum())
        self.error.add(found.max_error, label)
        if found.largest and found.max_error:
            self.share_of_largest.add(found.max_error / found.largest, label)
        if cosine is not None:
            self._cosines.add(cosine)
            self.cosine_gap.add(1 - cosine, label)
        if not found.same or changed:
            sample = SampleDistance(label, cosine, found.max_error, changed, found.note)
            self.differing += 1
            self.mismatch = self.mismatch or (None if is_measured else sample)
            self.worst = sorted([*self.worst, sample], key=_badness)[:WORST_KEPT]
        shown = self.mismatch or next(iter(self.worst), None)
        self.note = shown.note if shown else self.note or found.note
        return decisions

    def _add_values(
        self, label: str, a: Array, b: Array, real: Array | None, found: Distance
    ) -> float | None:
        """Returns the sample's cosine. That of a lone label is 1 or 0."""
        output, spread = self.output, self.output.spread
        if spread is None or not a.size:
            return float(found.same) if a.size == 1 else found.cosine
        real = counted(a, real)
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.asarray(b - a) if real is None else np.where(real, b - a, 0)
            squares, count = spread.pool(np.square(errors)), spread.count(a, real)
        if self._squares is not None:
            squares, count = squares + spread.pool(self._squares), count + spread.pool(self._count)
        self._squares, self._count = squares, count
        near_ties = output.scores is not None or a.ndim > 2
        values, axis, combine = output.without_filler(a), output.axis, None
        if (blank := output.blank) is not None:
            old, new = (np.asarray(each.argmax(axis)) for each in (a, b))
            combine = partial(ctc.stretch_errors, old, new, blank)
        worst = spread.worst_position(values, errors, axis, combine, near_ties=near_ties)
        self.position.add(worst, label)
        if output.is_one_number:
            self._numbers.add(*((a, b) if real is None else (a[real], b[real])))
        return None if a.size == 1 else found.cosine

    def _add_decisions(self, own: Decisions, scored: Decisions | None) -> bool:
        """Returns whether a class has changed, in an output that looks like classes."""
        if not own.old.size:
            return False
        same, (others, alarms) = np.asarray(own.old == own.new), self.output.away(own)
        away = others | alarms
        whole, part, expected = own.old_probability, own.new_probability, own.expected_probability
        if self.output.is_labels and scored and scored.old.shape == same.shape:
            # A label that changes with a near-tie of the scores loses only as much as they do.
            whole, with_scores = scored.old_probability, scored.old != scored.new
            part = np.where(same, whole, with_scores * scored.new_probability)
            expected = (same | with_scores) * scored.expected_probability
        self.agreement.add(float(same.mean()))
        self.agreement_away.add(int(same[away].sum()), int(away.sum()))
        if self.output.has_classes:
            self.kept.add(part, expected, whole)
            # False alarms are here because they changed, so they count as they were seen.
            self.kept_away.add(part[away], np.where(alarms, part, expected)[away], whole[away])
        return (self.output.has_classes or self.output.is_one_number) and not same.all()


class Summary:
    """Every output over the samples so far. `tolerance` says what counts as only rounding."""

    def __init__(self, outputs: Mapping[str, Output], tolerance: Tolerance) -> None:
        self.outputs = {name: OutputSummary(output) for name, output in outputs.items()}
        self.samples = 0
        self._tolerance = tolerance

    def add(
        self,
        label: str,
        expected: Mapping[str, Any],
        actual: Mapping[str, Any],
        padding: Sequence[Padding] = (),
    ) -> None:
        self.samples += 1
        scored = None
        for each in sorted(self.outputs.values(), key=lambda each: each.output.scores is None):
            pair = expected[each.name], actual.get(each.name)
            decisions = each.add(label, *pair, self._tolerance, padding, scored)
            scored = scored or (decisions if each.output.scores else None)


class _CosineAboutTheMean:
    """Of two long vectors, less the first one's mean. An offset would make any two look alike."""

    def __init__(self) -> None:
        self._sums = np.zeros(6)
        self._origin: float | None = None

    def add(self, a: Array, b: Array) -> None:
        if a.size:
            self._origin = float(a.flat[0]) if self._origin is None else self._origin
            a, b = (each.astype(np.float64) - self._origin for each in (a, b))
            self._sums += a.size, a.sum(), b.sum(), (a * a).sum(), (a * b).sum(), (b * b).sum()

    @property
    def value(self) -> float | None:
        count, a, b, aa, ab, bb = map(float, self._sums)
        if self._origin is None:
            return None
        centre = a / count if aa else -self._origin  # a constant is compared about zero
        ab, bb = ab - centre * (a + b - count * centre), bb - centre * (2 * b - count * centre)
        aa -= centre * (2 * a - count * centre)
        if aa <= 0 or bb <= 0:
            return 0.0 if aa > 0 or bb > 0 else None
        return max(-1.0, min(1.0, ab / math.sqrt(aa) / math.sqrt(bb)))


def _badness(sample: SampleDistance) -> tuple[bool, bool, float, float]:
    cosine = 1 if sample.cosine is None else sample.cosine
    return sample.max_error is not None, not sample.top_changed, cosine, -(sample.max_error or 0)
