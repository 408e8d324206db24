"""Horizontal bar charts that start at zero."""

from collections.abc import Sequence
from typing import NamedTuple

from ortkit.report.charts.canvas import BLUE, to_svg
from ortkit.report.charts.rows import baseline, row_canvas
from ortkit.report.charts.scales import Scale

_HEIGHT = 10


class Bar(NamedTuple):
    name: str
    value: float
    figures: str
    colour: str = BLUE


def draw_bars(bars: Sequence[Bar], title: str) -> str:
    scale = Scale.from_zero([bar.value for bar in bars], margin=0.02)
    with row_canvas([(bar.name, bar.figures) for bar in bars], _HEIGHT, scale, title) as axes:
        axes.barh(
            [baseline(row, _HEIGHT) for row in range(len(bars))],
            [scale.clip(bar.value) for bar in bars],
            _HEIGHT,
            align="edge",
            color=[bar.colour for bar in bars],
        )
        return to_svg(axes)
