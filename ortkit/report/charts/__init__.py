"""Charts, drawn by matplotlib as SVG that needs no script."""

import os
import sys
from contextlib import suppress


def _import_matplotlib() -> None:
    """Its import fails if MPLBACKEND is not installed here, as when a notebook starts us."""
    if "matplotlib" in sys.modules or not (backend := os.environ.pop("MPLBACKEND", None)):
        return
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with suppress(ValueError):
        matplotlib.rcParams["backend"] = backend


_import_matplotlib()
