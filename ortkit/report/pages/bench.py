"""The page of `ortkit bench`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from ortkit._util.text import format_bytes, format_number
from ortkit.report.blocks import (
    Chart,
    Column,
    LabelledText,
    Note,
    Page,
    Section,
    Stat,
    Table,
    View,
    numbers,
)
from ortkit.report.charts.canvas import path_colour
from ortkit.report.charts.plots import draw_lines
from ortkit.report.charts.rows import HOW_TO_READ, Samples, draw_distributions, in_charts
from ortkit.report.formats.bench import SAMPLES_NEEDED, Finding, Report, Result, Skip
from ortkit.report.pages import common

_END_TO_END = "end_to_end"
_GENERATION = [("generate", "prefill"), ("generate", "decode")]
_COLUMNS = (
    *map(Column, ("scenario", "case", "path")),
    *numbers("calls", "p50 ms", "p90 ms", "p99 ms", "items/s"),
)
_Series: TypeAlias = dict[float, Result]
"""Results by their load: a batch size or an arrival rate."""


def compose(report: Report) -> Page:
    whole = [each for each in report.results if each.path == _END_TO_END] or report.results
    conclusion, speed = _headline(whole)
    start_up = (
        f"load {format_number(report.load_ms)} ms{_cache_times(report)}, "
        f"first run {format_number(report.first_run_ms)} ms; "
        f"peak memory {format_bytes(report.peak_rss_bytes)}"
    )
    facts = [LabelledText("Start-up", [start_up]), LabelledText("Replayed", _replays(report))]
    notes = [*map(_finding, report.findings), _skips(report.skipped), *common.problems(report)]
    return Page(
        [
            Section("Set-up", [*common.session_facts(report), *facts]),
            common.inputs_section(report.inputs, report.guesses, report.shapes),
            Section("Scaling", charts=lambda: _scaling(report.results)),
            Section("Latency", charts=lambda: _distributions(report.results), lead=HOW_TO_READ),
            Section("Results", [Table(_COLUMNS, list(map(_row, report.results)))]),
            Section("Findings", notes),
        ],
        conclusion,
        subjects=[f"{report.model.path} on {report.provider}"],
        stats=[*speed, _memory(report)],
    )


def _replays(report: Report) -> list[str]:
    if report.replayed_runs is None:
        return []
    return [f"{report.replayed_runs:,} runs and steps, not counting the compute path's"]


def _cache_times(report: Report) -> str:
    if report.cold_load_ms is None or report.cached_load_ms is None:
        return ""
    cold, cached = map(format_number, (report.cold_load_ms, report.cached_load_ms))
    return f" (cold {cold} ms, cached {cached} ms)"


def _row(result: Result) -> list[str]:
    tails = (common.percentile(result, name) for name in ("p90", "p99"))
    figures = (format_number(result.p50_ms), *tails, format_number(result.items_per_s))
    return [result.scenario, result.case, result.path, f"{result.iterations:,}", *figures]


def _finding(finding: Finding) -> Note:
    note = Note(finding.scenario, [finding.summary])
    failed = {View.HTML: f"{finding.scenario} failed"}
    return replace(note, tone="bad", label_in=failed) if finding.failed else note


def _skips(skipped: Sequence[Skip]) -> Note:
    """One paragraph for each reason, naming all that it ruled out."""
    by_reason: dict[str, list[str]] = {}
    for skip in skipped:
        name = f"{skip.scenario} ({skip.part})" if skip.part else skip.scenario
        by_reason.setdefault(skip.reason, []).append(name)
    lines = [f"{', '.join(names)}: {reason.rstrip('.')}." for reason, names in by_reason.items()]
    return Note("Skipped", lines, "warning")


def _headline(results: Sequence[Result]) -> tuple[str, list[Stat]]:
    if not results:
        return "Nothing was timed", []
    # The cascade of the coarse scenario counts items that the model never ran.
    plain_runs = [result for result in results if result.scenario != "coarse"]
    first, best = results[0], max(plain_runs or results, key=lambda result: result.items_per_s)
    if [(each.scenario, each.case) for each in results[:2]] == _GENERATION:
        wait, pace = format_number(first.p50_ms), format_number(results[1].items_per_s)
        return f"{wait} ms to the first token, and {pace} tokens a second", [
            Stat("First token", wait, "ms", f"after {first.items:,} tokens"),
            Stat("Decoding", pace, "tokens/s", f"of {results[1].iterations:,} steps"),
        ]
    tail = Stat("p99 latency", format_number(first.p99_ms), "ms", f"of {first.iterations:,} timed")
    median, throughput = format_number(first.p50_ms), format_number(best.items_per_s)
    up_to = "up to " if len(results) > 1 else ""
    return f"{median} ms a call, and {up_to}{throughput} items a second", [
        Stat("Median latency", median, "ms", f"{first.scenario}, {first.case}"),
        *([tail] if first.iterations >= SAMPLES_NEEDED["p99"] else []),
        Stat("Best throughput", throughput, "items/s", f"{best.scenario}, {best.case}"),
    ]


def _memory(report: Report) -> Stat:
    amount, unit = format_bytes(report.peak_rss_bytes).split()
    return Stat("Peak memory", amount, unit, "of the whole process")


def _distributions(results: Sequence[Result]) -> Iterator[Chart]:
    by_scenario: dict[str, list[Samples]] = {}
    for result in results:
        name = result.case if result.path == _END_TO_END else f"{result.case}, {result.path}"
        samples = Samples(name, result.samples_ms, path_colour(result.path))
        by_scenario.setdefault(result.scenario, []).append(samples)
    for scenario, rows in by_scenario.items():
        for title, part in in_charts(scenario, rows):
            yield Chart(title, draw_distributions(part))


def _scaling(results: Sequence[Result]) -> list[Chart]:
    pairs = filter(None, [*_by_batch_size(results), _by_rate(results)])
    # The page fills one column before the next, so this sets each pair side by side.
    return [chart for column in zip(*pairs, strict=True) for chart in column]


def _by_batch_size(results: Sequence[Result]) -> Iterator[list[Chart]]:
    """A pair of charts for each shape. A case's name ends in its shape, if there are several."""
    by_shape: dict[str, dict[str, _Series]] = {}
    for result in results:
        if result.scenario in ("single", "batch"):
            shape = result.case.partition(" ")[2]
            by_shape.setdefault(shape, {}).setdefault(result.path, {})[result.items] = result
    for shape, paths in by_shape.items():
        title = f"by batch size, {shape}" if shape else "by batch size"
        yield _pair(paths, title, "batch size", "items/s")


def _by_rate(results: Sequence[Result]) -> list[Chart]:
    served = {
        float(result.case.removeprefix("rate=")): result
        for result in results
        if (result.scenario, result.path) == ("server", _END_TO_END)
        and result.case.startswith("rate=")
    }
    return _pair({_END_TO_END: served}, "by arrival rate", "arrivals (requests/s)", "requests/s")


def _pair(paths: Mapping[str, _Series], title: str, across: str, unit: str) -> list[Chart]:
    """Throughput and latency against load, if at least two loads were timed."""
    if len(whole := paths.get(_END_TO_END, {})) < 2:
        return []
    throughputs = {
        path: [(load, result.items_per_s) for load, result in series.items()]
        for path, series in paths.items()
    }
    latencies = {
        "p50": [(load, result.p50_ms) for load, result in whole.items()],
        "p99": [(load, result.p99_ms) for load, result in whole.items()],
    }
    if any(result.iterations < SAMPLES_NEEDED["p99"] for result in whole.values()):
        del latencies["p99"]
    return [
        Chart(f"Throughput {title}", draw_lines(throughputs, across, f"throughput ({unit})")),
        Chart(f"Latency {title}", draw_lines(latencies, across, "latency (ms)", from_zero=False)),
    ]
