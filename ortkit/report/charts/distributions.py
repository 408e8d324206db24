"""Latency histograms, one above the other on one axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortkit._util.text import format_number
from ortkit.report.charts.canvas import BLUE, INK, to_svg
from ortkit.report.charts.rows import baseline, row_canvas
from ortkit.report.charts.scales import AxisScale
from ortkit.report.formats.bench import SAMPLES_NEEDED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HOW_TO_READ = (
    "Each row is a histogram of calls. The dot is the median, and its line ends at p99, or at the "
    "slowest of too few calls. An arrowhead marks calls beyond the axis."
)

_HEIGHT = 30
_WHISKER_GAP = 5
_TALLEST_BIN = 22
_BINS = 100
_Numbers: TypeAlias = NDArray[np.float64]


class Samples(NamedTuple):
    name: str
    times_ms: Sequence[float]
    colour: str = BLUE


def draw_distributions(rows: Sequence[Samples]) -> str:
    """The axis ends just past the largest p99, so that one stall does not flatten the rest."""
    times = [np.asarray(row.times_ms, np.float64) for row in rows]
    ends = ["p99" if len(each) >= SAMPLES_NEEDED["p99"] else "max" for each in times]
    marks = [
        np.percentile(each, (50, 99 if end == "p99" else 100)).tolist()
        for each, end in zip(times, ends, strict=True)
    ]
    lowest = min(float(np.percentile(each, 1, method="lower")) for each in times)
    scale = AxisScale.around([lowest, *(p99 for _, p99 in marks)])
    lines = [
        (row.name, f"p50 {format_number(p50)}, {end} {format_number(p99)}")
        for row, end, (p50, p99) in zip(rows, ends, marks, strict=True)
    ]
    with row_canvas(lines, _HEIGHT, scale, "latency (ms)") as axes:
        edges = scale.steps(_BINS)
        for index, (row, each, (p50, p99)) in enumerate(zip(rows, times, marks, strict=True)):
            level = baseline(index, _HEIGHT) + 2
            _histogram(axes, each, edges, level + _WHISKER_GAP, row.colour)
            _whisker(axes, scale.clip(p50), scale.clip(p99), level)
            if each.min() < scale.low:
                axes.plot(edges[1], level, "<", color=INK, markersize=4.5)
            if each.max() > scale.high:
                axes.plot(edges[-2], level, ">", color=INK, markersize=4.5)
        return to_svg(axes)


def _histogram(axes: Axes, times: _Numbers, edges: _Numbers, floor: float, colour: str) -> None:
    counts, _ = np.histogram(times, edges)
    heights = _TALLEST_BIN * (counts / max(counts.max(), 1))
    heights[counts > 0] += 1  # a bin with one call in a million still shows
    axes.stairs(floor + heights, edges, baseline=floor, fill=True, color=colour, linewidth=0)


def _whisker(axes: Axes, p50: float, p99: float, level: float) -> None:
    axes.plot([p50, p99], [level, level], "-|", color=INK, linewidth=1, markersize=5, markevery=[1])
    axes.plot(p50, level, "o", color=INK, markersize=4.5, clip_on=False)
