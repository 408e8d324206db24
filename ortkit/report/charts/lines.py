"""Lines through measured points, such as throughput against batch size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

from ortkit.report.charts.canvas import Margins, canvas, path_colour, to_svg
from ortkit.report.charts.scales import Scale, format_tick

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLOT_MARGINS = Margins(left=58, right=14, top=28)

_HEIGHT = 190
_LINE_STYLES = ("o-", "s--", "^:")
_LEAST_TICK_GAP = 0.09
_MOST_MARKERS = 24


def draw_lines(
    lines: Mapping[str, Sequence[tuple[float, float]]],
    x_title: str,
    y_title: str,
    *,
    from_zero: bool = True,
) -> str:
    """The lines' names are ortkit's own, so they need no shortening."""
    xs, ys = zip(*(point for line in lines.values() for point in line), strict=True)
    across = Scale.around(xs)
    with canvas(_HEIGHT, PLOT_MARGINS) as axes:
        across.set_x(axes, x_title)
        (Scale.from_zero(ys) if from_zero else Scale.around(ys)).set_y(axes, y_title)
        ticks = _spaced(sorted(set(xs)), across)
        axes.set_xticks(ticks, [format_tick(tick) for tick in ticks])
        axes.grid(axis="y")
        for (name, line), style in zip(lines.items(), cycle(_LINE_STYLES)):
            size = 5 if len(line) <= _MOST_MARKERS else 2.5
            x, y = zip(*sorted(line), strict=True)
            axes.plot(
                x, y, style, color=path_colour(name), label=name, markersize=size, linewidth=1.5
            )
        legend_above(axes)
        return to_svg(axes)


def legend_above(axes: Axes) -> None:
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


def _spaced(values: Sequence[float], scale: Scale) -> list[float]:
    """The measured values to use as ticks: those whose labels have room."""
    kept = [values[0]]
    for value in values[1:]:
        gap = _LEAST_TICK_GAP * max(1, len(format_tick(value)) / 3)
        if scale.share(value) - scale.share(kept[-1]) >= gap:
            kept.append(value)
    return kept
