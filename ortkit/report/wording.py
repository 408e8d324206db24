"""Options, ratios and accuracy figures in words, for the pages and for the tools' own messages."""

from collections.abc import Mapping

from ortkit.timing.ratio import Ratio

SOFTWARE_WARNING = "The device is a software adapter: these timings say nothing about a GPU."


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


def format_error(error: float | None, digits: int = 3) -> str:
    return "-" if error is None else f"{error:.{digits}g}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}" if 0.1 <= ratio < 1000 else f"{ratio:.2g}"
