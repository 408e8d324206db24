"""The page of `ortkit bench`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ortkit._util.text import format_bytes, format_number
from ortkit.report import charts
from ortkit.report.blocks import Chart, Column, Note, Page, Section, Stat, Table, View, numbers
from ortkit.report.formats.bench import SAMPLES_NEEDED, Finding, Report, Result, Skip
from ortkit.report.pages import common

_END_TO_END = "end_to_end"
_GENERATION = [("generate", "prefill"), ("generate", "decode")]
_COLUMNS = (
    *map(Column, ("scenario", "case", "path")),
    *numbers("calls", "p50 ms", "p90 ms", "p99 ms", "items/s"),
)


def compose(report: Report) -> Page:
    whole = [each for each in report.results if each.path == _END_TO_END] or report.results
    conclusion, speed = _headline(whole)
    amount, unit = format_bytes(report.peak_rss_bytes).split()
    facts = common.session_facts(report)
    facts["Start-up"] = f"{_start_up_times(report)}; peak memory {amount} {unit}"
    if (replayed := report.replayed_runs) is not None:
        facts["Replayed"] = f"{replayed:,} runs and steps, not counting the compute path's"
    notes = [*map(_finding, report.findings), _skips(report.skipped), *common.problems(report)]
    return Page(
        [
            common.set_up(report.model, facts),
            common.inputs_section(report.inputs, report.guesses, report.shapes),
            Section("Scaling", _scaling(report.results)),
            Section("Latency", list(_histograms(report.results)), charts.ABOUT_HISTOGRAMS),
            Section("Results", [Table(_COLUMNS, list(map(_row, report.results)))]),
            Section("Findings", notes),
        ],
        conclusion,
        subjects=[f"{report.model.path} on {report.provider}"],
        stats=[*speed, Stat("Peak memory", amount, unit, "of the whole process")],
    )


def _start_up_times(report: Report) -> str:
    load = f"load {format_number(report.load_ms)} ms"
    if report.cold_load_ms is not None and report.cached_load_ms is not None:
        cold, cached = map(format_number, (report.cold_load_ms, report.cached_load_ms))
        load += f" (cold {cold} ms, cached {cached} ms)"
    return f"{load}, first run {format_number(report.first_run_ms)} ms"


def _row(result: Result) -> list[str]:
    tails = (
        format_number(time) if result.iterations >= SAMPLES_NEEDED[name] else "-"
        for name, time in (("p90", result.p90_ms), ("p99", result.p99_ms))
    )
    figures = (format_number(result.p50_ms), *tails, format_number(result.items_per_s))
    return [result.scenario, result.case, result.path, f"{result.iterations:,}", *figures]


def _finding(finding: Finding) -> Note:
    name, text = finding.scenario, finding.summary
    failure = Note(name, text, "bad", label_in={View.HTML: f"{name} failed"})
    return failure if finding.failed else Note(name, text)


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


def _histograms(results: Sequence[Result]) -> Iterator[Chart]:
    by_scenario = defaultdict(list)
    for each in results:
        name = each.case if each.path == _END_TO_END else f"{each.case}, {each.path}"
        by_scenario[each.scenario].append((name, each.samples_ms, charts.path_colour(each.path)))
    for scenario, rows in by_scenario.items():
        yield from charts.histograms(scenario, rows)


def _scaling(results: Sequence[Result]) -> list[Chart]:
    """Throughput and latency against the batch size of each shape, and against the arrival rate."""
    series: dict[tuple[str, str, str], dict[str, dict[float, Result]]] = defaultdict(dict)
    for each in results:
        if each.scenario in ("single", "batch"):
            # A case's name ends in its shape, if there are several.
            title = ", ".join(["batch size", *each.case.split(" ", 1)[1:]])
            series[title, "batch size", "items/s"].setdefault(each.path, {})[each.items] = each
        elif (each.scenario, each.path, each.case[:5]) == ("server", _END_TO_END, "rate="):
            paths = series["arrival rate", "arrivals (requests/s)", "requests/s"]
            paths.setdefault(each.path, {})[float(each.case.removeprefix("rate="))] = each
    pairs = filter(None, (_pair(paths, *words) for words, paths in series.items()))
    # The page fills one column before the next, so this sets each pair side by side.
    return [chart for column in zip(*pairs, strict=True) for chart in column]


def _pair(
    paths: Mapping[str, Mapping[float, Result]], title: str, across: str, unit: str
) -> list[Chart]:
    """`paths` holds each path's results by their load. One load makes no charts."""
    if len(whole := paths.get(_END_TO_END, {})) < 2:
        return []
    rates = {path: {n: each.items_per_s for n, each in paths[path].items()} for path in paths}
    times = {"p50": {load: each.p50_ms for load, each in whole.items()}}
    if all(each.iterations >= SAMPLES_NEEDED["p99"] for each in whole.values()):
        times["p99"] = {load: each.p99_ms for load, each in whole.items()}
    return [
        charts.lines(f"Throughput by {title}", rates, across, f"throughput ({unit})", floor=0),
        charts.lines(f"Latency by {title}", times, across, "latency (ms)"),
    ]
