"""Facts of a report in words, the same for the terminal and for the HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from ortkit._util.text import format_bytes, format_number, format_shape

if TYPE_CHECKING:
    from ortkit.report.formats.bench import Report, Result, Skip
    from ortkit.report.formats.compare import Side
    from ortkit.report.formats.profile import Profile
    from ortkit.report.formats.tune import Tuning
    from ortkit.samples import InputNote

RESULT_LABELS = ("scenario", "case", "path")
RESULT_NUMBERS = ("calls", "p50 ms", "p90 ms", "p99 ms", "items/s")
SOFTWARE_WARNING = "The device is a software adapter: these timings say nothing about a GPU."

_ALWAYS_SHOWN = ("intra_threads", "inter_threads", "mem_arena", "pool_size")


def describe_machine(environment: Mapping[str, object]) -> str:
    return (
        f"{environment['cpu']}; usable cores: {environment['usable_cores']}; "
        f"onnxruntime {environment['onnxruntime']}"
    )


def describe_inputs(inputs: Iterable[InputNote]) -> list[str]:
    return [
        f"{note.name} {note.dtype} {format_shape(note.shape)}: {note.source}" for note in inputs
    ]


def format_options(options: Mapping[str, object]) -> str:
    """As `name=value` words."""
    return " ".join(f"{name}={format_option(value)}" for name, value in options.items())


def format_option(value: object) -> str:
    if isinstance(value, Mapping):
        return ",".join(f"{name}:{item}" for name, item in value.items()) or "none"
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def notable_options(options: Mapping[str, object]) -> dict[str, object]:
    """Of a report's options, the main ones and those that differ from the defaults."""
    from ortkit._util.json_values import plain
    from ortkit.options import Options

    defaults = plain(Options())
    shown = {
        name: value
        for name, value in options.items()
        if name in _ALWAYS_SHOWN or (name != "provider" and value != defaults.get(name))
    }
    if isinstance(batching := shown.get("batching"), dict):
        del shown["batching"]
        shown |= batching
    return shown


def describe_provider(report: Report | Profile | Side) -> list[str]:
    nodes = ", ".join(f"{count:,} on {name}" for name, count in report.placement.items())
    passed_over = (f"passed over {line}" for line in describe_passed_over(report.fallbacks))
    return [f"{report.provider} ({report.device.name}); nodes: {nodes or 'none'}", *passed_over]


def describe_passed_over(reasons: Mapping[str, str]) -> list[str]:
    """Most machines lack several providers, so only the cause is shown, without the fix."""
    causes = {
        name: why.removeprefix(f"Provider {name!r} cannot run. ") for name, why in reasons.items()
    }
    return [f"{name}: {cause.split('. ')[0]}" for name, cause in causes.items()]


def describe_options(report: Report | Profile) -> list[str]:
    shown = notable_options(report.options) | {"callers": report.settings["callers"]}
    unapplied = (f"{name} was not applied: {why}" for name, why in report.unapplied.items())
    return [format_options(shown), *unapplied]


def describe_start_up(report: Report) -> str:
    return (
        f"load {format_number(report.load_ms)} ms, "
        f"first run {format_number(report.first_run_ms)} ms; "
        f"peak memory {format_bytes(report.peak_rss_bytes)}"
    )


def describe_shapes(report: Report | Tuning) -> list[str]:
    return [f"{', '.join(report.shapes)}; Inputs shows the first"] if report.shapes else []


def describe_skips(skipped: Iterable[Skip]) -> list[str]:
    """One paragraph for each reason, naming all that it ruled out."""
    by_reason: dict[str, list[str]] = {}
    for skip in skipped:
        name = f"{skip.scenario} ({skip.part})" if skip.part else skip.scenario
        by_reason.setdefault(skip.reason, []).append(name)
    return [f"{', '.join(names)}: {reason.rstrip('.')}." for reason, names in by_reason.items()]


def result_row(result: Result) -> list[str]:
    """The cells under RESULT_LABELS and RESULT_NUMBERS."""
    numbers = (result.p50_ms, result.p90_ms, result.p99_ms, result.items_per_s)
    calls = f"{result.iterations:,}"
    return [result.scenario, result.case, result.path, calls, *map(format_number, numbers)]
