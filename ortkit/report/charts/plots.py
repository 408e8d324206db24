"""Charts with two axes: lines through measured points, and numbered candidates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

from ortkit.report.charts.canvas import (
    BLUE,
    FONT_SIZE,
    GREEN,
    INK,
    MUTED,
    RED,
    WIDTH,
    AxisScale,
    Margins,
    canvas,
    format_tick,
    path_colour,
    to_svg,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARGINS = Margins(left=58, right=14, top=28)

_LINES_HEIGHT = 190
_LINE_STYLES = ("o-", "s--", "^:")
_LEAST_TICK_GAP = 0.09
_MOST_MARKERS = 24

_POINTS_HEIGHT = 250
_PLOT_WIDTH = WIDTH - _MARGINS.left - _MARGINS.right
_MARKERS: dict[str, dict[str, Any]] = {
    "winner": {"marker": "*", "color": GREEN, "markersize": 20, "zorder": 3},
    "default": {"marker": "s", "color": INK, "markersize": 7, "zorder": 4},
    "other": {"marker": "o", "color": BLUE, "markersize": 8, "alpha": 0.6},
}
_MARKERS |= {"written": _MARKERS["winner"], "passes": _MARKERS["other"]}
_MARKERS["fails"] = {"marker": "X", "color": RED, "markersize": 9}
_LABEL_OFFSETS = ((0, 14), (0, -14), (15, 0), (-15, 0))
_CLEARANCE = 13


def draw_lines(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    x_title: str,
    y_title: str,
    *,
    from_zero: bool = True,
) -> str:
    """The lines' names are ortkit's own, so they need no shortening."""
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    across = AxisScale.around(xs)
    with canvas(_LINES_HEIGHT, _MARGINS) as axes:
        across.set_x(axes, x_title)
        (AxisScale.from_zero(ys) if from_zero else AxisScale.around(ys)).set_y(axes, y_title)
        ticks = _spaced(sorted(set(xs)), across)
        axes.set_xticks(ticks, [format_tick(tick) for tick in ticks])
        axes.grid(axis="y")
        for (name, line), style in zip(lines.items(), cycle(_LINE_STYLES)):
            size = 5 if len(line) <= _MOST_MARKERS else 2.5
            x, y = zip(*sorted(line), strict=True)
            axes.plot(
                x, y, style, color=path_colour(name), label=name, markersize=size, linewidth=1.5
            )
        _legend_above(axes)
        return to_svg(axes)


def _legend_above(axes: Axes) -> None:
    axes.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1.02),
        ncols=4,
        borderpad=0,
        borderaxespad=0,
        handlelength=1.6,
        handletextpad=0.4,
        columnspacing=0.9,
    )


def _spaced(values: Sequence[float], scale: AxisScale) -> list[float]:
    """The measured values to use as ticks: those whose labels have room."""
    kept = [values[0]]
    for value in values[1:]:
        gap = _LEAST_TICK_GAP * max(1, len(format_tick(value)) / 3)
        if scale.share(value) - scale.share(kept[-1]) >= gap:
            kept.append(value)
    return kept


class Point(NamedTuple):
    number: int
    x: float
    y: float
    role: str
    """It chooses the marker, and is shown in the legend."""


def draw_points(
    points: Sequence[Point], x_title: str, y_title: str, limit_ms: float | None = None
) -> str:
    xs = [point.x for point in points]
    across = AxisScale.around([*xs, limit_ms] if limit_ms else xs, margin=0.1)
    up = AxisScale.around([point.y for point in points], margin=0.12)
    with canvas(_POINTS_HEIGHT, _MARGINS) as axes:
        across.set_x(axes, x_title)
        up.set_y(axes, y_title)
        axes.grid()
        for role, style in _MARKERS.items():
            if chosen := [point for point in points if point.role == role]:
                _, x, y, _ = zip(*chosen, strict=True)
                axes.plot(
                    x, y, linestyle="none", clip_on=False, label=role, mec="white", mew=0.6, **style
                )
        if limit_ms:
            label = f"limit, {format_tick(limit_ms)} ms"
            axes.axvline(limit_ms, color=RED, linestyle="--", linewidth=1.2, label=label)
            axes.axvspan(limit_ms, across.high, color=RED, alpha=0.06, linewidth=0)
        _label_points(axes, points, across, up)
        _legend_above(axes)
        return to_svg(axes)


def _label_points(axes: Axes, points: Sequence[Point], across: AxisScale, up: AxisScale) -> None:
    """Puts each point's number beside it, where that is clear of other points and numbers."""
    places = {  # the default may also be the winner
        number: (_PLOT_WIDTH * across.share(x), _POINTS_HEIGHT * up.share(y))
        for number, x, y, _ in points
    }
    taken = list(places.values())
    for number, (x, y) in places.items():
        free = ((x + dx, y + dy) for dx, dy in _LABEL_OFFSETS if _is_clear(x + dx, y + dy, taken))
        if spot := next(free, None):
            taken.append(spot)
            axes.annotate(
                str(number),
                spot,
                xycoords="axes points",
                ha="center",
                va="center",
                color=MUTED,
                fontsize=FONT_SIZE - 2,
            )


def _is_clear(x: float, y: float, taken: Sequence[tuple[float, float]]) -> bool:
    return all(max(abs(x - other_x), abs(y - other_y)) >= _CLEARANCE for other_x, other_y in taken)
