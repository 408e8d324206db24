"""Options, ratios and accuracy figures in words, for the pages and for the tools' own messages."""

import math
from collections.abc import Mapping

from ortkit.timing.ratio import Ratio

SOFTWARE_WARNING = "The device is a software adapter: these timings say nothing about a GPU."

_NONE = "-"
_COSINE_PLACES = 6


def format_options(options: Mapping[str, object]) -> str:
    """As `name=value` words."""
    return " ".join(f"{name}={format_option(value)}" for name, value in options.items())


def format_option(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{item}" for name, item in value.items()) or "none"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def format_interval(ratio: Ratio) -> str:
    if ratio.low is None or ratio.high is None:
        return "too few rounds"
    return f"{format_ratio(ratio.low)} to {format_ratio(ratio.high)}"


def format_error(error: float | None) -> str:
    return _NONE if error is None else f"{error:.3g}"


def format_cosine(cosine: float | None) -> str:
    """Rounded down, so that one below a limit never reads as the limit."""
    if cosine is None:
        return _NONE
    scale = 10**_COSINE_PLACES
    return f"{math.floor(round(cosine * scale, 4)) / scale:.{_COSINE_PLACES}f}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 1000 else f"{ratio:.2g}"
