"""Options and warnings in words."""

from collections.abc import Mapping

SOFTWARE_WARNING = "The device is a software adapter: these timings say nothing about a GPU."


def format_options(options: Mapping[str, object]) -> str:
    """As `name=value` words."""
    return " ".join(f"{name}={format_option(value)}" for name, value in options.items())


def format_option(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{item}" for name, item in value.items()) or "none"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)
