"""Charts as SVG that needs no script. matplotlib is imported only when one is drawn.

Sizes are in points, and the page shows a point as about a pixel. A function that is given no
rows or points returns no chart.
"""

from __future__ import annotations

import io
import math
import os
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from ortkit._util.text import format_number, printable
from ortkit.memory.dtypes import Array
from ortkit.report.blocks import Chart
from ortkit.report.formats.bench import SAMPLES_NEEDED
from ortkit.report.wording import format_interval
from ortkit.timing.ratio import CONFIDENCE, SAME_WITHIN, Ratio, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INK, _MUTED, _FAINT, _RULE = "#1b2430", "#596573", "#9aa4b0", "#e6e9ed"
# From Okabe and Ito's palette, which stays distinct under every common colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"

ABOUT_HISTOGRAMS = (
    "Each row is a histogram of calls. The dot is the median, and its line ends at p99, or at the "
    "slowest of too few calls. An arrowhead marks calls beyond the axis."
)

_WIDTH, _FONT_SIZE, _POINTS_PER_INCH = 400, 12, 72
_BOTTOM, _TEXT_HEIGHT = 44, 26
_LOG_FROM, _WIDEST_LOG = 8, 1e6  # ratios of an axis's ends. A linear one crowds small values
_MOST_TICK_CHARACTERS = 32
_MOST_ROWS = 6  # a multiple of 2 and 3, so that a case's paths stay in one chart
_STYLE = {
    "font.size": _FONT_SIZE,
    "text.color": INK,
    "text.parse_math": False,  # or a name with two dollar signs would be read as a formula
    "svg.fonttype": "none",  # text stays text, drawn with the reader's fonts
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _MUTED,
    "axes.labelpad": 6,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.borderaxespad": 0,
    "legend.handlelength": 1.6,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 0.9,
    "xtick.color": _FAINT,
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
    "ytick.major.size": 0,
}
_MARKERS: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "color": GREEN, "markersize": 20, "zorder": 3},
    "default": {"marker": "s", "color": INK, "markersize": 7, "zorder": 4},
    "other": {"marker": "o", "color": BLUE, "markersize": 8, "alpha": 0.6},
}
_MARKERS |= {"written": _MARKERS["winner"], "passes": _MARKERS["other"]}
_MARKERS["fails"] = {"marker": "X", "color": RED, "markersize": 9}
_VERDICTS = {"faster": GREEN, "slower": RED, "same": INK, "inconclusive": _MUTED}

_Row = TypeVar("_Row")
_Line = Mapping[float, float]


class Bar(NamedTuple):
    name: str
    figures: str
    value: float
    colour: str


class Point(NamedTuple):
    number: int
    x: float
    y: float
    role: str
    """It chooses the marker, and is shown in the legend."""


def path_colour(path: str) -> str:
    """The colour of a timed path, such as compute, in every chart."""
    return {"compute": ORANGE, "queue": GREEN}.get(path, BLUE)


def bars(title: str, rows: Sequence[Bar], across: str) -> list[Chart]:
    def draw(axes: Axes) -> None:
        values, colours = [row.value for row in rows], [row.colour for row in rows]
        _scale(axes.xaxis, [0, *values], across, margin=0.02)
        floors = _name_rows(axes, [(row.name, row.figures) for row in rows], height=10)
        axes.barh(floors, values, height=10, align="edge", color=colours)

    return [Chart(title, draw)] if rows else []


def histograms(
    title: str, rows: Sequence[tuple[str, Sequence[float], str]], caption: str = ""
) -> Iterator[Chart]:
    """A row is a name, times in milliseconds, and a colour."""

    def draw(rows: Sequence[tuple[str, Sequence[float], str]], axes: Axes) -> None:
        texts, marks = [], []
        for name, times, _ in rows:
            end, rank = ("p99", 99) if len(times) >= SAMPLES_NEEDED["p99"] else ("max", 100)
            p50, tail = np.percentile(times, (50, rank))
            texts.append((name, f"p50 {format_number(p50)}, {end} {format_number(tail)}"))
            marks.append((np.percentile(times, 1, method="lower"), p50, tail))
        # The axis ends just past the largest p99, so that one stall does not flatten the rest.
        low, high = _scale(axes.xaxis, np.ravel(marks).tolist(), "latency (ms)")
        edges = (np.geomspace if axes.get_xscale() == "log" else np.linspace)(low, high, 101)
        floors = _name_rows(axes, texts, height=30)
        for (_, times, colour), mark, floor in zip(rows, marks, floors, strict=True):
            counts, _ = np.histogram(times, edges)
            heights = 22 * counts / max(counts.max(), 1) + (counts > 0)  # so that one call shows
            base, level, whisker = floor + 7, floor + 2, np.clip(mark[1:], low, high)
            axes.stairs(base + heights, edges, baseline=base, fill=True, color=colour, linewidth=0)
            axes.plot(whisker, [level] * 2, "-|", color=INK, linewidth=1, ms=5, markevery=[1])
            axes.plot(whisker[0], level, "o", color=INK, markersize=4.5, clip_on=False)
            if min(times) < low:
                axes.plot(edges[1], level, "<", color=INK, markersize=4.5)
            if max(times) > high:
                axes.plot(edges[-2], level, ">", color=INK, markersize=4.5)

    return _in_parts(title, rows, draw, caption)


def ratios(
    title: str,
    rows: Sequence[tuple[str, Ratio, Verdict]],
    across: str,
    confidence: float = CONFIDENCE,
    remark: str = "",
) -> Iterator[Chart]:
    """Ratios of two times with their intervals, against the line of no change."""

    def draw(rows: Sequence[tuple[str, Ratio, Verdict]], axes: Axes) -> None:
        shown = [0.9, 1.1, *(ratio.value for _, ratio, _ in rows)]
        ends = [(ratio.low or ratio.value, ratio.high or ratio.value) for _, ratio, _ in rows]
        # A very wide interval, as from few rounds, runs off the axis instead of stretching it.
        shown += np.clip(ends, min(shown) / 5, max(shown) * 5).ravel().tolist()
        _scale(axes.xaxis, shown, across, unit="x")
        texts = [(name, f"{verdict}: {format_interval(ratio)}") for name, ratio, verdict in rows]
        floors, same = _name_rows(axes, texts, height=20), (1 / (1 + SAME_WITHIN), 1 + SAME_WITHIN)
        for (_, ratio, verdict), interval, floor in zip(rows, ends, floors, strict=True):
            axes.fill_between(same, floor, floor + 20, color=_RULE, linewidth=0)
            axes.vlines(1, floor, floor + 20, colors=INK, linewidth=1)
            axes.hlines(floor + 10, *interval, colors=_VERDICTS[verdict], linewidth=2.5)
            axes.plot(ratio.value, floor + 10, "o", color=_VERDICTS[verdict], ms=9, mec="white")

    caption = (
        f"{remark}Left of the upright line is faster. A bar is the {100 * confidence:g}% "
        f"confidence interval, and the grey band is a change of {SAME_WITHIN:.0%} or less."
    )
    return _in_parts(title, rows, draw, caption)


def lines(
    title: str, named: Mapping[str, _Line], across: str, up: str, floor: float = math.inf
) -> Chart:
    """Each line maps x to y. The upright axis reaches down to `floor`, if that is given."""

    def draw(axes: Axes) -> None:
        xs = sorted({x for line in named.values() for x in line})
        ys = [y for line in named.values() for y in line.values()]
        _resize(axes, 190, left=58, right=14, top=28)
        _scale(axes.xaxis, xs, across)
        _scale(axes.yaxis, [floor, *ys], up)
        ticks = xs[:1]  # the measured values, as far as their labels have room
        for x in xs[1:]:
            if _place(axes, x)[0] - _place(axes, ticks[-1])[0] >= 10 * max(3, len(_in_full(x))):
                ticks.append(x)
        axes.set_xticks(ticks, map(_in_full, ticks))
        axes.grid(axis="y")
        for (name, line), style in zip(named.items(), cycle(("o-", "s--", "^:"))):
            size, points = 5 if len(line) <= 24 else 2.5, np.transpose(sorted(line.items()))
            axes.plot(*points, style, color=path_colour(name), label=name, markersize=size)

    return Chart(title, draw)


def scatter(
    title: str,
    points: Sequence[Point],
    across: str,
    up: str,
    caption: str,
    limit_ms: float | None = None,
) -> list[Chart]:
    def draw(axes: Axes) -> None:
        xs = [point.x for point in points]
        _resize(axes, 250, left=58, right=14, top=28)
        _, high = _scale(axes.xaxis, [*xs, limit_ms] if limit_ms else xs, across, margin=0.1)
        _scale(axes.yaxis, [point.y for point in points], up, margin=0.12)
        axes.grid()
        for role, style in _MARKERS.items():
            if chosen := [(point.x, point.y) for point in points if point.role == role]:
                x, y = np.transpose(chosen)
                axes.plot(x, y, ls="none", clip_on=False, label=role, mec="white", mew=0.6, **style)
        if limit_ms:
            label = f"limit, {_in_full(limit_ms)} ms"
            axes.axvline(limit_ms, color=RED, linestyle="--", linewidth=1.2, label=label)
            axes.axvspan(limit_ms, high, color=RED, alpha=0.06, linewidth=0)
        _number_points(axes, points)

    return [Chart(title, draw, caption)] if points else []


def to_svg(chart: Chart) -> str:
    """An inline <svg> element. The user's settings of matplotlib are neither used nor changed."""
    _import_matplotlib()
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figure, file = Figure(dpi=_POINTS_PER_INCH), io.StringIO()
        chart.draw(axes := figure.add_subplot())
        axes.spines[["left", "right", "top"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1.02), ncols=4)
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=no_metadata)
    svg = file.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # ids would repeat in a page


def _import_matplotlib() -> None:
    """The import fails if MPLBACKEND names a missing back end, as it can under a notebook."""
    if "matplotlib" in sys.modules or not (backend := os.environ.pop("MPLBACKEND", None)):
        return
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


def _in_parts(
    title: str, rows: Sequence[_Row], draw: Callable[[Sequence[_Row], Axes], None], caption: str
) -> Iterator[Chart]:
    for start in range(0, len(rows), _MOST_ROWS):
        part = partial(draw, rows[start : start + _MOST_ROWS])
        yield Chart(f"{title}, continued", part) if start else Chart(title, part, caption)


def _resize(axes: Axes, height: float, left: float = 0, right: float = 0, top: float = 0) -> None:
    figure: Any = axes.figure
    whole = top + height + _BOTTOM
    figure.set_size_inches(_WIDTH / _POINTS_PER_INCH, whole / _POINTS_PER_INCH)
    figure.subplots_adjust(left / _WIDTH, _BOTTOM / whole, 1 - right / _WIDTH, 1 - top / whole)


def _scale(
    axis: Any, values: Sequence[float], title: str, margin: float = 0.06, unit: str = ""
) -> tuple[float, float]:
    """Makes an axis hold the values, none negative, and returns its ends."""
    from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator

    finite = [value for value in values if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0) or 1
    if is_log := 0 < _LOG_FROM * low <= high:
        low = max(low, high / _WIDEST_LOG)
        low, high = low / (high / low) ** margin, high * (high / low) ** margin
        steps = (1, 2, 5) if high < 100 * low else (1, 3) if high < 1000 * low else (1,)
        rounded = LogLocator(subs=steps, numticks=99).tick_values(low, high)
    else:
        room = margin * max(high - low, high / 2 if high == low else high / 20)
        low, high = max(low - room, 0), high + room
        rounded = MaxNLocator(6, steps=(1, 2, 5, 10), min_n_ticks=3).tick_values(low, high)
    ticks = [tick for tick in rounded if low <= tick <= high]
    in_short = EngFormatter(sep="") if high >= 10_000 else _in_full
    labels = [(in_short if tick >= 1000 else _in_full)(tick) + unit for tick in ticks]
    step = 2 if len(labels) * max(map(len, labels), default=0) > _MOST_TICK_CHARACTERS else 1
    name = axis.axis_name
    axis.axes.set(**{f"{name}scale": "log" if is_log else "linear", f"{name}lim": (low, high)})
    axis.set_ticks(ticks[::step], labels[::step])
    axis.set_label_text(f"{title}, log scale" if is_log else title)
    axis.axes.minorticks_off()
    return low, high


def _in_full(tick: float) -> str:
    return f"{tick:,.9f}".rstrip("0").rstrip(".")


def _place(axes: Axes, x: float, y: float = 1) -> Array:
    """Where a pair of values lies in the figure."""
    return np.asarray(axes.transData.transform((x, y)))


def _number_points(axes: Axes, points: Sequence[Point]) -> None:
    """Puts each point's number beside it, where that is clear of other points and numbers."""
    places = {point.number: _place(axes, point.x, point.y) for point in points}
    taken = list(places.values())
    for number, place in places.items():
        for spot in place + np.array([(0, 14), (0, -14), (15, 0), (-15, 0)]):
            if np.abs(taken - spot).max(axis=1).min() >= 13:
                taken.append(spot)
                x, y = axes.transData.inverted().transform(spot)
                axes.text(x, y, str(number), ha="center", va="center", color=_MUTED, fontsize=10)
                break


def _name_rows(axes: Axes, texts: Sequence[tuple[str, str]], height: float) -> list[float]:
    """Writes each row's name and figures, with `height` below them. Returns each row's floor."""
    floors = [-(row + 1) * (_TEXT_HEIGHT + height) for row in range(len(texts))]
    _resize(axes, 8 - floors[-1])
    axes.set(ylim=(floors[-1] - 8, 0), yticks=[])
    ticks, across = axes.get_xticks(), axes.get_yaxis_transform()
    for tick, label in zip(ticks, axes.get_xticklabels(), strict=True):
        place, half = _place(axes, tick)[0], _text_width(label.get_text()) / 2
        if not half <= place <= _WIDTH - half:
            label.set_horizontalalignment("left" if place < half else "right")
    for (name, figures), floor in zip(texts, floors, strict=True):
        line, room = floor + height + 5, _WIDTH - _text_width(figures) - _FONT_SIZE
        axes.text(0, line, _shorten(printable(name), room), transform=across)
        axes.text(1, line, figures, transform=across, ha="right", color=_MUTED)
        axes.vlines(ticks, floor, floor + height, colors=_RULE, linewidth=1, zorder=0)
    return floors


def _shorten(text: str, room: float) -> str:
    """Cuts the middle, since names that are alike tend to differ at one end."""
    cuts = (f"{text[:keep]}…{text[-keep:]}" for keep in range(int(room / _FONT_SIZE), 0, -1))
    return next((each for each in (text, *cuts) if _text_width(each) <= room), "…")


def _text_width(text: str) -> float:
    """An overestimate, since the reader's font is not known."""
    return _FONT_SIZE * sum(map(_ems, text))


def _ems(char: str) -> float:
    if char in " .,:;/!|'()[]fijlrt":
        return 0.4
    if char in "MWmw@%…" or unicodedata.east_asian_width(char) in "WF":
        return 1.05
    return 0.63 if char.isascii() and not char.isupper() else 0.78
