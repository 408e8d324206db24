"""Charts made of rows: bars and latency histograms. Each row has its name above its marks."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ortkit._util.text import format_number, printable
from ortkit.report.charts.canvas import (
    BLUE,
    FONT_SIZE,
    INK,
    MUTED,
    RULE,
    WIDTH,
    AxisScale,
    Margins,
    canvas,
    to_svg,
)
from ortkit.report.formats.bench import SAMPLES_NEEDED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TEXT_HEIGHT = 26
_MOST_ROWS = 6  # a multiple of 2 and 3, so that a case's paths stay in one chart
_GAP = 12
_Item = TypeVar("_Item")

_BAR_HEIGHT = 10
HOW_TO_READ = (
    "Each row is a histogram of calls. The dot is the median, and its line ends at p99, or at the "
    "slowest of too few calls. An arrowhead marks calls beyond the axis."
)

_HISTOGRAM_HEIGHT = 30
_WHISKER_GAP = 5
_TALLEST_BIN = 22
_BINS = 100
_Numbers: TypeAlias = NDArray[np.float64]


@contextmanager
def row_canvas(
    lines: Sequence[tuple[str, str]], height: float, scale: AxisScale, title: str, unit: str = ""
) -> Iterator[Axes]:
    """Each row has `height` for its marks, which stand on `baseline(row, height)`."""
    whole = len(lines) * (_TEXT_HEIGHT + height)
    with canvas(whole + 8, Margins()) as axes:
        scale.set_x(axes, title, unit)
        axes.set(ylim=(-whole - 8, 0), yticks=[])
        _keep_ticks_inside(axes, scale)
        across = axes.get_yaxis_transform()
        for row, (name, figures) in enumerate(lines):
            bottom = baseline(row, height)
            line = bottom + height + 5
            room = WIDTH - text_width(figures) - _GAP
            axes.text(0, line, shorten(printable(name), room), transform=across)
            axes.text(1, line, figures, transform=across, ha="right", color=MUTED)
            # Grid lines stop short of the text.
            axes.vlines(scale.ticks(), bottom, bottom + height, colors=RULE, linewidth=1, zorder=0)
        yield axes


def baseline(row: int, height: float) -> float:
    return -(row + 1) * (_TEXT_HEIGHT + height)


def in_charts(title: str, items: Sequence[_Item]) -> Iterator[tuple[str, Sequence[_Item]]]:
    """The title and the rows of each chart that these items need."""
    for start in range(0, len(items), _MOST_ROWS):
        yield f"{title}, continued" if start else title, items[start : start + _MOST_ROWS]


def shorten(text: str, room: float) -> str:
    """Cuts the middle, since names that are alike tend to differ at one end."""
    if text_width(text) <= room:
        return text
    keep = min(len(text) // 2, int(room / FONT_SIZE))
    while keep > 1 and text_width(f"{text[:keep]}…{text[-keep:]}") > room:
        keep -= 1
    return f"{text[:keep]}…{text[-keep:]}"


def text_width(text: str) -> float:
    """An overestimate, since the reader's font is not known."""
    return FONT_SIZE * sum(map(_ems, text))


def _ems(char: str) -> float:
    if char in " .,:;/!|'()[]fijlrt":
        return 0.4
    if char in "MWmw@%…" or unicodedata.east_asian_width(char) in "WF":
        return 1.05
    return 0.63 if char.isascii() and not char.isupper() else 0.78


def _keep_ticks_inside(axes: Axes, scale: AxisScale) -> None:
    for tick, label in zip(scale.ticks(), axes.get_xticklabels(), strict=True):
        position, half = WIDTH * scale.share(tick), text_width(label.get_text()) / 2
        if not half <= position <= WIDTH - half:
            label.set_horizontalalignment("left" if position < half else "right")


class Bar(NamedTuple):
    name: str
    value: float
    figures: str
    colour: str = BLUE


def draw_bars(bars: Sequence[Bar], title: str) -> str:
    scale = AxisScale.from_zero([bar.value for bar in bars], margin=0.02)
    with row_canvas([(bar.name, bar.figures) for bar in bars], _BAR_HEIGHT, scale, title) as axes:
        axes.barh(
            [baseline(row, _BAR_HEIGHT) for row in range(len(bars))],
            [scale.clip(bar.value) for bar in bars],
            _BAR_HEIGHT,
            align="edge",
            color=[bar.colour for bar in bars],
        )
        return to_svg(axes)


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
    with row_canvas(lines, _HISTOGRAM_HEIGHT, scale, "latency (ms)") as axes:
        edges = scale.steps(_BINS)
        for index, (row, each, (p50, p99)) in enumerate(zip(rows, times, marks, strict=True)):
            level = baseline(index, _HISTOGRAM_HEIGHT) + 2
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
