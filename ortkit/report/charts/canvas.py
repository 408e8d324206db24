"""The charts' style, a figure that leaves matplotlib's settings alone, and SVG output."""

from __future__ import annotations

import io
import os
import re
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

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
