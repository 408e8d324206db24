"""The page of `ortkit bench`."""

from collections.abc import Iterator, Sequence

from ortkit._text import format_bytes, format_number
from ortkit.bench import wording
from ortkit.bench.html.blocks import Chart, Note, Page, Section, Stat, Table
from ortkit.bench.html.charts.canvas import BLUE, GREEN, ORANGE
from ortkit.bench.html.charts.distributions import HOW_TO_READ, Samples, draw_distributions
from ortkit.bench.html.charts.lines import draw_lines
from ortkit.bench.html.charts.rows import in_charts
from ortkit.bench.report import Report, Result

_WHOLE_CALL = "end_to_end"
_PATH_COLOURS = {"compute": ORANGE, "queue": GREEN}


def compose(report: Report) -> Page:
    whole = [each for each in report.results if each.path == _WHOLE_CALL] or report.results
    rows = [wording.result_row(result) for result in report.results]
    return Page(
        subject=f"{report.model.path} on {report.provider}",
        conclusion=_conclusion(whole),
        stats=[*_speed(whole), *_start_up(report)],
        notes=[
            *_findings(report),
            Note("Skipped", wording.describe_skips(report.skipped), "warning"),
        ],
        sections=[
            Section("Latency", HOW_TO_READ, charts=list(_distributions(report.results))),
            Section("Throughput", charts=[*_by_batch_size(report), *_by_rate(report)]),
            Section("Results", table=Table(wording.RESULT_LABELS, wording.RESULT_NUMBERS, rows)),
            Section("Set-up", facts=_set_up(report)),
        ],
    )


def _conclusion(results: Sequence[Result]) -> str:
    if not results:
        return "Nothing was timed"
    first, best = results[0], _highest_throughput(results)
    return (
        f"{format_number(first.p50_ms)} ms a call, and {'up to ' if len(results) > 1 else ''}"
        f"{format_number(best.items_per_s)} items a second"
    )


def _highest_throughput(results: Sequence[Result]) -> Result:
    """A cascade counts items that the model never saw, so it does not speak for the model."""
    plain_runs = [result for result in results if result.scenario != "coarse"]
    return max(plain_runs or results, key=lambda result: result.items_per_s)


def _speed(results: Sequence[Result]) -> Iterator[Stat]:
    if not results:
        return
    first, best = results[0], _highest_throughput(results)
    yield Stat("Median latency", format_number(first.p50_ms), "ms", _name(first))
    yield Stat("p99 latency", format_number(first.p99_ms), "ms", f"of {first.iterations:,} timed")
    yield Stat("Best throughput", format_number(best.items_per_s), "items/s", _name(best))


def _name(result: Result) -> str:
    return f"{result.scenario}, {result.case}"


def _start_up(report: Report) -> Iterator[Stat]:
    first_run = f"first run {format_number(report.first_run_ms)} ms"
    yield Stat("Load", format_number(report.load_ms), "ms", first_run)
    amount, unit = format_bytes(report.peak_rss_bytes).split()
    yield Stat("Peak memory", amount, unit, "of the process")


def _findings(report: Report) -> Iterator[Note]:
    summaries: dict[tuple[str, bool], list[str]] = {}
    for finding in report.findings:
        summaries.setdefault((finding.scenario, finding.failed), []).append(finding.summary)
    for (scenario, failed), said in summaries.items():
        yield Note(f"{scenario} failed", said, "bad") if failed else Note(scenario, said)


def _distributions(results: Sequence[Result]) -> Iterator[Chart]:
    by_scenario: dict[str, list[Samples]] = {}
    for result in results:
        name = result.case if result.path == _WHOLE_CALL else f"{result.case}, {result.path}"
        samples = Samples(name, result.samples_ms, _PATH_COLOURS.get(result.path, BLUE))
        by_scenario.setdefault(result.scenario, []).append(samples)
    for scenario, rows in by_scenario.items():
        for index, part in enumerate(in_charts(rows)):
            yield Chart(f"{scenario}, continued" if index else scenario, draw_distributions(part))


def _by_batch_size(report: Report) -> Iterator[Chart]:
    """A pair of charts for each shape."""
    by_shape: dict[str, dict[str, dict[int, Result]]] = {}
    for result in report.results:
        if result.scenario in ("single", "batch"):
            shape = result.case.partition(" ")[2]
            by_shape.setdefault(shape, {}).setdefault(result.path, {})[result.items] = result
    for shape, paths in by_shape.items():
        if any(len(sizes) > 1 for sizes in paths.values()):
            lines = {
                path: [(items, result.items_per_s) for items, result in sizes.items()]
                for path, sizes in paths.items()
            }
            title = f"By batch size, {shape}" if shape else "By batch size"
            yield Chart(title, draw_lines(lines, "batch size", "throughput (items/s)"))


def _by_rate(report: Report) -> Iterator[Chart]:
    """How the server's answers keep up, and slow down, as requests come faster."""
    served = {
        float(result.case.removeprefix("rate=")): result
        for result in report.results
        if (result.scenario, result.path) == ("server", _WHOLE_CALL)
        and result.case.startswith("rate=")
    }
    if len(served) < 2:
        return
    across = "arrivals (requests/s)"
    answered = {"answered": [(rate, result.items_per_s) for rate, result in served.items()]}
    yield Chart("By arrival rate", draw_lines(answered, across, "throughput (requests/s)"))
    latencies = {
        "p50": [(rate, result.p50_ms) for rate, result in served.items()],
        "p99": [(rate, result.p99_ms) for rate, result in served.items()],
    }
    yield Chart(
        "Latency under load", draw_lines(latencies, across, "latency (ms)", from_zero=False)
    )


def _set_up(report: Report) -> dict[str, Sequence[str]]:
    return {
        "Model": [report.model.path],
        "SHA-256": [report.model.sha256],
        "Provider": wording.describe_provider(report),
        "Options": wording.describe_options(report),
        "Inputs": wording.describe_inputs(report.inputs),
        "Shapes": wording.describe_shapes(report),
        "Guesses": report.guesses,
    }
