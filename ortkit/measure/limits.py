"""The limits on an output's accuracy: the defaults, what breaks one, and what can support one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ortkit.errors import OptionsError
from ortkit.measure.estimates import Kept, Share
from ortkit.measure.outputs import Output
from ortkit.measure.summary import OutputSummary

DEFAULT_MIN_KEPT = 0.99

_CONFIDENCE, _TINY = 0.95, 1e-12
_FOR_A_WORST_CASE = 100
_FEWEST_ROWS = 32  # however many positions each has
_CHANNEL_MARGIN = 1.15  # a channel's error is an average, so new samples move it little


@dataclass(frozen=True)
class Limits:
    """What an output is held to. None sets no limit."""

    tolerance: float | None = None
    """The largest absolute error in any value."""
    min_cosine: float | None = None
    """The least cosine of any sample."""
    min_agreement: float | None = None
    """The least share of top classes that are unchanged."""
    min_kept: float | None = None
    """The least share of accuracy that is kept."""
    max_median_channel: float | None = None
    """The largest error against spread in the median channel."""
    max_worst_channel: float | None = None
    """The same in the worst channel."""
    max_worst_position: float | None = None
    """The same in the worst position or row."""

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise OptionsError(f"--tolerance must be a number from 0, not {self.tolerance:g}.")
        if self.min_cosine is not None and not -1 <= self.min_cosine <= 1:
            raise OptionsError(f"--min-cosine must be from -1 to 1, not {self.min_cosine:g}.")
        for flag, share in (("--min-agreement", self.min_agreement), ("--min-kept", self.min_kept)):
            if share is not None and not 0 <= share <= 1:
                raise OptionsError(f"{flag} is a share from 0 to 1, such as 0.99, not {share:g}.")

    def __bool__(self) -> bool:
        return self != Limits()

    def with_defaults(self, output: Output, *, is_state: bool) -> Limits:
        """These limits, and the default ones for an output of this kind."""
        median, worst, position = 0.1, 0.2, 0.3 * (1 + output.channels**-0.5)
        if is_state:  # later steps show its effect on the other outputs
            return replace(self, max_median_channel=0.5)
        if output.acts_as_classes:
            # Among many classes, some never come near the top, and they barely vary.
            median, position = 0.2, 0.75
            worst = min(1, max(worst, worst * (output.channels / 10) ** (1 / 3)))
        kept = DEFAULT_MIN_KEPT if self.min_kept is None else self.min_kept
        own = replace(self, min_kept=kept if output.has_classes else None)
        if output.is_labels:
            return own
        return replace(
            own,
            max_median_channel=median,
            max_worst_channel=round(worst, 2),
            max_worst_position=round(position, 2),
        )

    def samples_needed(self, output: Output, samples: int) -> int:
        """How many samples like the `samples` that `output` has studied can support the limits."""
        positions = rows = 0
        if self.min_agreement:  # so that no change at all shows the share, with confidence
            positions = _trials_to_show(self.min_agreement)
        if self.min_kept:  # so that one ruined answer takes no more than the share allows
            positions = max(positions, min(round(1 / max(1 - self.min_kept, 1e-3)), 1000))
        if self.max_worst_position or self.max_median_channel:
            positions = max(positions, _FOR_A_WORST_CASE)
        if self.min_cosine is not None or self.tolerance is not None:
            rows = _FOR_A_WORST_CASE
        if not (self and output.positions):
            return 0
        rows = max(rows, min(positions, _FEWEST_ROWS))
        return math.ceil(samples * max(positions / output.positions, rows / output.rows))


def _trials_to_show(share: float) -> int:
    """A share of 1 cannot be shown, so it takes as many as 0.999 does."""
    return math.ceil(math.log(1 - _CONFIDENCE) / math.log(min(share, 0.999)))


class _Figure(NamedTuple):
    seen: float | None
    bound: float | None
    """What new samples of the same kind may give."""
    words: str
    """With {} for the figure."""
    is_worst_case: bool = False
    """Whether more samples can only make it worse. Otherwise it is an average."""


def breaches(limits: Limits, found: OutputSummary, *, for_new_data: bool) -> Iterator[str]:
    """Phrases such as "is off by 2 at line 7, beyond --tolerance 1".

    With `for_new_data`, a limit is also broken if new samples of the same kind may break it.
    """
    unmeasured = found.mismatch
    if found.output.is_labels and not _may_change(limits) and found.error.value is None:
        unmeasured = unmeasured or next(iter(found.worst), None)  # text has no error
    if limits and unmeasured:
        yield f"differs at {unmeasured.label}: {unmeasured.note}"
        return
    for name, limit in _applying(limits, found).items():
        sign = -1 if name.startswith("min_") else 1
        flag = "the limit of" if name.startswith("max_") else f"--{name.replace('_', '-')}"
        against = f"{'below' if sign < 0 else 'beyond'} {flag} {limit:g}"
        for seen, bound, words, _ in figures(name, found):
            if seen is None:
                continue
            phrase = words.format(_format(name, seen))
            if sign * (seen - limit) > _TINY * (sign < 0):  # 99 of 100 must pass 0.99
                yield f"{phrase}, {against}"
                break
            if for_new_data and bound is not None and sign * (bound - limit) > _TINY:
                yield f"{phrase}, and new samples may give {_format(name, bound)}, {against}"
                break


def excess(limits: Limits, found: OutputSummary, share: float = 1) -> float:
    """The squared error over what the strictest limit allows, so that above 1 fails.

    If `found` holds only a `share` of the samples, it is the least that all of them could give.
    """
    ratios = [0.0]
    for name, limit in _applying(limits, found).items():
        for seen, bound, _, is_worst_case in figures(name, found):
            figure, weight = (seen, 1.0) if is_worst_case and share < 1 else (bound, share)
            if figure is not None and name.startswith("min_"):
                ratios.append(weight * (1 - figure) / max(1 - limit, _TINY))
            elif figure is not None:
                ratio = figure / max(limit, _TINY)
                ratios.append(weight * ratio * ratio)
    return math.inf if limits and found.mismatch else max(ratios)


def _applying(limits: Limits, found: OutputSummary) -> dict[str, float]:
    """The limits that are set, by name. Labels that may change have no error to measure."""
    if found.output.is_labels and _may_change(limits):
        limits = replace(limits, tolerance=None, min_cosine=None)
    return {name: limit for name, limit in vars(limits).items() if limit is not None}


def _may_change(limits: Limits) -> bool:
    return limits.min_agreement is not None or limits.min_kept is not None


def figures(limit: str, found: OutputSummary) -> list[_Figure]:
    """What the field of Limits called `limit` applies to."""
    if limit in ("min_agreement", "min_kept"):
        return _of_classes(limit, found)
    if limit == "tolerance":
        words = f"is off by {{}}{_at(found.error.at)}"
        return [_Figure(found.error.value, found.error.bound, words, is_worst_case=True)]
    if limit == "min_cosine":
        return _of_cosines(found)
    if limit == "max_worst_position":
        worst = found.position
        words = f"is off by {{}} of its spread in the worst position{_at(worst.at)}"
        return [_Figure(worst.value, worst.bound, words, is_worst_case=True)]
    if (channels := found.channels) is None:
        return []
    is_median = limit == "max_median_channel"
    error = channels.median if is_median else channels.worst
    where = " in the median channel" if is_median else _at(channels.where)
    words = f"is off by {{}} of its spread{where if channels.where else ''}"
    return [_Figure(error, error * _CHANNEL_MARGIN, words)]


def _of_classes(limit: str, found: OutputSummary) -> list[_Figure]:
    away = "away from its commonest class"
    shares: dict[str, Kept | Share]
    if limit == "min_kept":
        words = "keeps {} of its accuracy"
        shares = {words: found.kept, f"{words} {away}": found.kept_away}
    else:
        words = f"keeps its {'label' if found.output.is_labels else 'top class'} in {{}} of the"
        shares = {f"{words} samples": found.agreement}
        shares[f"{words} positions {away}"] = found.agreement_away
    return [_Figure(share.value, share.bound, words) for words, share in shares.items()]


def _of_cosines(found: OutputSummary) -> list[_Figure]:
    gap, across, cosines = found.cosine_gap, found.cosine_across, []
    if gap.value is not None and gap.bound is not None:
        words = f"has a cosine of {{}}{_at(gap.at)}"
        cosines.append(_Figure(1 - gap.value, max(-1, 1 - gap.bound), words, is_worst_case=True))
    if across is not None:
        bound = max(-1, 1 - (1 - across) * _CHANNEL_MARGIN**2)
        cosines.append(_Figure(across, bound, "has a cosine of {} about its mean"))
    return cosines


def _at(label: str) -> str:
    return f" at {label}".replace("{", "{{").replace("}", "}}")


def _format(limit: str, figure: float) -> str:
    if limit in ("min_agreement", "min_kept"):
        return format_share(figure)
    return format_cosine(figure) if limit == "min_cosine" else f"{figure:.3g}"


def round_down(value: float, places: int) -> float:
    """So that a figure below a limit never reads as the limit."""
    return float(math.floor(round(value * 10**places, 4)) / 10**places)


def format_cosine(cosine: float | None) -> str:
    return "-" if cosine is None else f"{round_down(cosine, 6):.6f}"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{round_down(share * 100, 1):g}%"
