"""Ratios of two times with their intervals, against the line of no change."""

from collections.abc import Sequence
from typing import NamedTuple

from ortkit.report.charts.canvas import GREEN, INK, MUTED, RED, RULE, AxisScale, to_svg
from ortkit.report.charts.rows import baseline, row_canvas
from ortkit.report.wording import format_interval
from ortkit.timing.ratio import SAME_WITHIN, Ratio, Verdict

_HEIGHT = 20
_SAME = (1 / (1 + SAME_WITHIN), 1 + SAME_WITHIN)
_LEAST_SHOWN = (0.9, 1.1)
_FURTHEST_END = 5
_COLOURS: dict[Verdict, str] = {"faster": GREEN, "slower": RED, "same": INK, "inconclusive": MUTED}


class Interval(NamedTuple):
    name: str
    ratio: Ratio
    verdict: Verdict


def how_to_read(confidence: float) -> str:
    return (
        f"Left of the upright line is faster. A bar is the {100 * confidence:g}% confidence "
        f"interval, and the grey band is a change of {SAME_WITHIN:.0%} or less."
    )


def draw_ratios(rows: Sequence[Interval], title: str) -> str:
    scale = _scale([row.ratio for row in rows])
    lines = [(row.name, f"{row.verdict}: {format_interval(row.ratio)}") for row in rows]
    with row_canvas(lines, _HEIGHT, scale, title, unit="x") as axes:
        for index, (_, ratio, verdict) in enumerate(rows):
            bottom = baseline(index, _HEIGHT)
            middle, top = bottom + _HEIGHT / 2, bottom + _HEIGHT
            colour = _COLOURS[verdict]
            axes.fill_between(_SAME, bottom, top, color=RULE, linewidth=0)
            axes.vlines(1, bottom, top, colors=INK, linewidth=1)
            low, high = map(scale.clip, _ends(ratio))
            axes.hlines(middle, low, high, colors=colour, linewidth=2.5)
            axes.plot(ratio.value, middle, "o", color=colour, markersize=9, mec="white")
        return to_svg(axes)


def _scale(ratios: Sequence[Ratio]) -> AxisScale:
    """A very wide interval, as from few rounds, runs off the axis instead of stretching it."""
    shown = [*(ratio.value for ratio in ratios), *_LEAST_SHOWN]
    bounds = AxisScale(min(shown) / _FURTHEST_END, max(shown) * _FURTHEST_END)
    return AxisScale.around([*shown, *(bounds.clip(end) for each in ratios for end in _ends(each))])


def _ends(ratio: Ratio) -> tuple[float, float]:
    return ratio.low or ratio.value, ratio.high or ratio.value
