"""Latency histograms, one above the other on one axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from ortkit._text import format_number
from ortkit.bench.html.charts.canvas import BLUE, INK, to_svg
from ortkit.bench.html.charts.rows import baseline, row_canvas
from ortkit.bench.html.charts.scales import Scale

HOW_TO_READ = (
    "Each row is a histogram of calls. The dot is the median, and its line ends at p99. "
    "An arrowhead marks calls beyond the axis."
)

_HEIGHT = 30
_WHISKER_HEIGHT = 7
_BINS = 100


class Samples(NamedTuple):
    name: str
    times_ms: Sequence[float]
    colour: str = BLUE


def draw_distributions(rows: Sequence[Samples]) -> str:
    """The axis ends just past the largest p99, so that one stall does not flatten the rest."""
    times = [np.asarray(row.times_ms, np.float64) for row in rows]
    marks = [np.percentile(each, (1, 50, 99)).tolist() for each in times]
    scale = Scale.around([mark for each in marks for mark in each])
    lines = [
        (row.name, f"p50 {format_number(p50)}, p99 {format_number(p99)}")
        for row, (_, p50, p99) in zip(rows, marks, strict=True)
    ]
    with row_canvas(lines, _HEIGHT, scale, "latency (ms)") as axes:
        for index, (row, each, (_, p50, p99)) in enumerate(zip(rows, times, marks, strict=True)):
            bottom = baseline(index, _HEIGHT)
            edges = scale.steps(_BINS)
            counts, _ = np.histogram(each, edges)
            _histogram(axes, counts.tolist(), edges.tolist(), bottom + _WHISKER_HEIGHT, row.colour)
            _whisker(axes, scale.clip(p50), scale.clip(p99), bottom + 2)
            if each.max() > scale.high:
                axes.plot(scale.steps(_BINS)[-2], bottom + 2, ">", color=INK, markersize=4.5)
        return to_svg(axes)


def _histogram(
    axes: Axes, counts: list[int], edges: list[float], floor: float, colour: str
) -> None:
    # A bin with one call in a million still shows.
    unit = (_HEIGHT - _WHISKER_HEIGHT) / max(*counts, 1)
    tops = [floor + (max(count * unit, 1) if count else 0) for count in counts]
    axes.stairs(tops, edges, baseline=floor, fill=True, color=colour, linewidth=0)


def _whisker(axes: Axes, p50: float, p99: float, level: float) -> None:
    axes.plot([p50, p99], [level, level], "-|", color=INK, linewidth=1, markersize=5, markevery=[1])
    axes.plot(p50, level, "o", color=INK, markersize=4.5, clip_on=False)
