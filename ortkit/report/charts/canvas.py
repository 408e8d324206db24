"""The charts' style, their axes, a figure that leaves matplotlib's settings alone, and SVG."""

from __future__ import annotations

import io
import math
import os
import re
import sys
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDTH = 400
"""In points, as all sizes here are. The page shows a point as about a pixel."""
FONT_SIZE = 12

INK, MUTED, FAINT, RULE = "#1b2430", "#596573", "#9aa4b0", "#e6e9ed"
# From Okabe and Ito's palette, which stays distinct under every common colour blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"

_POINTS_PER_INCH = 72
_STYLE = {
    "font.size": FONT_SIZE,
    "text.color": INK,
    "text.parse_math": False,  # or a name with two dollar signs would be read as a formula
    "svg.fonttype": "none",  # text stays text, drawn with the reader's fonts
    "axes.edgecolor": FAINT,
    "axes.labelcolor": MUTED,
    "axes.labelpad": 6,
    "axes.axisbelow": True,
    "axes.facecolor": "none",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.facecolor": "none",
    "grid.color": RULE,
    "legend.frameon": False,
    "xtick.color": FAINT,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.major.size": 0,
}
_LOG_FROM = 8  # the ratio of the ends at which a linear axis crowds the small values
_MOST_TICKS = 6
_MOST_CHARACTERS = 32
_MOST_DECADES = 6
_LOG_STEPS = ((1, 2, 5), (1, 3), (1,))


class Margins(NamedTuple):
    left: float = 0
    right: float = 0
    top: float = 0
    bottom: float = 44


def path_colour(path: str) -> str:
    """The colour of a timed path, such as compute, in every chart."""
    return {"compute": ORANGE, "queue": GREEN}.get(path, BLUE)


@contextmanager
def canvas(height: float, margins: Margins) -> Iterator[Axes]:
    """Axes of this height, to draw on and pass to `to_svg` before the block ends."""
    _import_matplotlib()
    import matplotlib.style
    from matplotlib.figure import Figure

    # The salt keeps one chart's ids apart from another's on the same page.
    style = _STYLE | {"svg.hashsalt": uuid.uuid4().hex}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        whole = height + margins.top + margins.bottom
        figure = Figure((WIDTH / _POINTS_PER_INCH, whole / _POINTS_PER_INCH), _POINTS_PER_INCH)
        width = WIDTH - margins.left - margins.right
        yield figure.add_axes(
            (margins.left / WIDTH, margins.bottom / whole, width / WIDTH, height / whole)
        )


def to_svg(axes: Axes) -> str:
    """An inline <svg> element, without prologue, metadata or ids that would repeat in a page."""
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    assert isinstance(axes.figure, Figure)
    file = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    FigureCanvasSVG(axes.figure).print_svg(file, metadata=no_metadata)  # type: ignore[no-untyped-call]
    svg = file.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])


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


@dataclass(frozen=True)
class AxisScale:
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, values: Sequence[float], margin: float = 0.06) -> Self:
        """Holds the values, none negative, with a margin. Logarithmic if they are far apart."""
        finite = [value for value in values if math.isfinite(value)]
        high = max(finite, default=0) or 1
        low = min(finite, default=0)
        if low > 0 and high >= _LOG_FROM * low:
            low = max(low, high / 10**_MOST_DECADES)
            room = (high / low) ** margin
            return cls(low / room, high * room, log=True)
        room = margin * max(high - low, high / 2 if high == low else high / 20)
        return cls(max(low - room, 0), high + room)

    @classmethod
    def from_zero(cls, values: Sequence[float], margin: float = 0.08) -> Self:
        return cls(0, (max(filter(math.isfinite, values), default=0) or 1) * (1 + margin))

    def steps(self, count: int) -> NDArray[np.float64]:
        """The edges of this many parts that look equally wide."""
        return (np.geomspace if self.log else np.linspace)(self.low, self.high, count + 1)

    def clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)

    def share(self, value: float) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        if self.log:
            return math.log(self.clip(value) / self.low) / math.log(self.high / self.low)
        return (self.clip(value) - self.low) / (self.high - self.low)

    def ticks(self) -> list[float]:
        ticks = self._round_numbers()
        crowded = len(ticks) * max(map(len, _short_ticks(ticks)), default=0) > _MOST_CHARACTERS
        return ticks[::2] if crowded else ticks

    def _round_numbers(self) -> list[float]:
        from matplotlib.ticker import MaxNLocator

        if not self.log:
            locator = MaxNLocator(_MOST_TICKS, steps=(1, 2, 5, 10), min_n_ticks=3)
            return self._within(locator.tick_values(self.low, self.high))
        decades = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for steps in _LOG_STEPS:
            ticks = self._within([step * 10.0**decade for decade in decades for step in steps])
            if len(ticks) <= _MOST_TICKS:
                return ticks
        return ticks[::2]

    def set_x(self, axes: Axes, title: str, unit: str = "") -> None:
        axes.set_xscale("log" if self.log else "linear")
        axes.set_xticks(self.ticks(), [tick + unit for tick in _short_ticks(self.ticks())])
        axes.set(xlim=(self.low, self.high), xlabel=self._titled(title))
        axes.minorticks_off()

    def set_y(self, axes: Axes, title: str) -> None:
        axes.set_yscale("log" if self.log else "linear")
        axes.set_yticks(self.ticks(), _short_ticks(self.ticks()))
        axes.set(ylim=(self.low, self.high), ylabel=self._titled(title))
        axes.minorticks_off()

    def _titled(self, title: str) -> str:
        return f"{title}, log scale" if self.log else title

    def _within(self, ticks: Sequence[float]) -> list[float]:
        return [float(tick) for tick in ticks if self.low <= tick <= self.high]


def format_tick(value: float) -> str:
    return f"{value:,.9f}".rstrip("0").rstrip(".")


def _short_ticks(ticks: Sequence[float]) -> list[str]:
    """In thousands or millions if the largest needs that."""
    size, suffix = next(
        (size, suffix)
        for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))
        if max(ticks, default=0) >= 10 * size or size == 1
    )
    return [
        format_tick(tick / size) + suffix if tick >= size else format_tick(tick) for tick in ticks
    ]
