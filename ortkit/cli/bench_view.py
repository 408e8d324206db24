"""A benchmark report, laid out for people."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ortkit._text import format_bytes, format_shape
from ortkit.cli.console import Page

if TYPE_CHECKING:
    from ortkit.bench.report import Report, Result, Skip

_ALWAYS_SHOWN = ("intra_threads", "inter_threads", "mem_arena", "pool_size")


def print_report(report: Report) -> None:
    page = Page()
    page.field("Model", [report.model.path])
    page.field("Provider", _provider(report))
    page.field("Options", _options(report))
    page.field("Machine", [_machine(report)])
    page.field("Start-up", [_start_up(report)])
    page.gap()
    page.field("Inputs", _inputs(report))
    page.field(
        "Shapes", [f"{', '.join(report.shapes)}; Inputs shows the first"] if report.shapes else []
    )
    page.field("Guesses", report.guesses)
    page.gap()
    if report.results:
        page.table(
            ("scenario", "case", "path"),
            ("calls", "p50 ms", "p90 ms", "p99 ms", "items/s"),
            [_row(result) for result in report.results],
        )
    page.gap()
    for finding in report.findings:
        page.field(finding.scenario, [finding.summary], "bold red" if finding.failed else "bold")
    page.field("Skipped", _skips(report.skipped), "bold yellow")
    page.field("Warnings", report.warnings, "bold yellow")
    page.field("Incomplete", [report.stop_reason] if report.stop_reason else [], "bold red")
    page.print()


def _provider(report: Report) -> Iterator[str]:
    nodes = ", ".join(f"{count:,} on {name}" for name, count in report.placement.items())
    yield f"{report.provider} ({report.device.name}); nodes: {nodes or 'none'}"
    # "auto" passes over several on most machines, so only the cause is shown, without the fix.
    for name, reason in report.fallbacks.items():
        cause = reason.removeprefix(f"Provider {name!r} cannot run. ").split(". ")[0]
        yield f"passed over {name}: {cause}"


def _options(report: Report) -> Iterator[str]:
    from ortkit.bench.document import plain
    from ortkit.options import Options

    defaults = plain(Options())
    shown = {
        name: value
        for name, value in report.options.items()
        if name in _ALWAYS_SHOWN or (name != "provider" and value != defaults.get(name))
    }
    if isinstance(batching := shown.get("batching"), dict):
        del shown["batching"]
        shown |= batching
    shown["callers"] = report.settings["callers"]
    yield " ".join(f"{name}={_option_value(value)}" for name, value in shown.items())
    for name, reason in report.unapplied.items():
        yield f"{name} was not applied: {reason}"


def _option_value(value: object) -> object:
    if isinstance(value, dict):
        return ",".join(f"{name}:{item}" for name, item in value.items()) or "none"
    return ("on" if value else "off") if isinstance(value, bool) else value


def _machine(report: Report) -> str:
    facts = report.environment
    return (
        f"{facts['cpu']}; usable cores: {facts['usable_cores']}; onnxruntime {facts['onnxruntime']}"
    )


def _start_up(report: Report) -> str:
    return (
        f"load {_number(report.load_ms)} ms, first run {_number(report.first_run_ms)} ms; "
        f"peak memory {format_bytes(report.peak_rss_bytes)}"
    )


def _inputs(report: Report) -> list[str]:
    return [
        f"{note.name} {note.dtype} {format_shape(note.shape)}: {note.source}"
        for note in report.inputs
    ]


def _row(result: Result) -> list[str]:
    numbers = (result.p50_ms, result.p90_ms, result.p99_ms, result.items_per_s)
    calls = f"{result.iterations:,}"
    return [result.scenario, result.case, result.path, calls, *map(_number, numbers)]


def _skips(skipped: Sequence[Skip]) -> list[str]:
    """One paragraph for each reason, naming all that it ruled out."""
    by_reason: dict[str, list[str]] = {}
    for skip in skipped:
        name = f"{skip.scenario} ({skip.part})" if skip.part else skip.scenario
        by_reason.setdefault(skip.reason, []).append(name)
    return [f"{', '.join(names)}: {reason.rstrip('.')}." for reason, names in by_reason.items()]


def _number(value: float) -> str:
    """Three significant digits or more, with no exponent."""
    decimals = next((places for places in range(4) if value >= 10 ** (2 - places)), 4)
    return f"{value:,.{decimals}f}"
