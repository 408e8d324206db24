"""The page of `ortkit compare`."""

from collections.abc import Iterator, Sequence

from ortkit._util.text import format_number
from ortkit.report.blocks import Chart, Note, Page, Section, Stat, Table, Tone
from ortkit.report.charts.canvas import BLUE, ORANGE
from ortkit.report.charts.distributions import HOW_TO_READ, Samples, draw_distributions
from ortkit.report.charts.ratios import Interval, draw_ratios, how_to_read
from ortkit.report.charts.rows import in_charts
from ortkit.report.formats.bench import Result
from ortkit.report.formats.compare import Accuracy, Comparison, Measure, Side
from ortkit.report.wording import common
from ortkit.report.wording import compare as wording


def compose(report: Comparison) -> Page:
    workload = {
        "Method": wording.describe_method(report),
        "Inputs": common.describe_inputs(report.inputs),
        "Guesses": report.guesses,
    }
    return Page(
        subjects=[f"A: {report.a.label}", f"B: {report.b.label}"],
        conclusion=wording.headline(report).removesuffix("."),
        tone=_tone(report),
        stats=[*_speed_stats(report), *_accuracy_stats(report)],
        notes=[Note("Failed", report.failures, "bad")],
        sections=[
            Section(
                "Speed", charts=[*_ratios(report), *_distributions(report)], table=_speed(report)
            ),
            _accuracy(report),
            Section("Side A", facts=_side(report.a, report)),
            Section("Side B", facts=_side(report.b, report)),
            Section("Set-up", facts=workload),
        ],
    )


def _tone(report: Comparison) -> Tone:
    verdicts = {row.verdict for row in report.rows}
    if report.failed or verdicts == {"slower"}:
        return "bad"
    return "good" if verdicts == {"faster"} and not _beyond_measure(report) else "plain"


def _beyond_measure(report: Comparison) -> list[Accuracy]:
    """The outputs that differ in a way that has no figure, as by a NaN or a shape."""
    differing = (output for output in report.outputs if output.agreement == "differs")
    return [output for output in differing if output.max_error is None]


def _speed_stats(report: Comparison) -> list[Stat]:
    """Both sides of a lone case. Of several, B's best and worst."""
    rows = sorted(report.rows, key=lambda row: row.ratio.value)
    if len(rows) > 1:
        ends = {"B's best case": rows[0], "B's worst case": rows[-1]}
        return [
            Stat(label, format_number(100 * row.ratio.value) + "%", "of A's time", row.name)
            for label, row in ends.items()
        ]
    sides = {"A": rows[0].a, "B": rows[0].b} if rows else {}
    return [_figure(letter, result, report.measure) for letter, result in sides.items()]


def _figure(letter: str, result: Result, measure: Measure) -> Stat:
    tail = f"p99 {format_number(result.p99_ms)} ms"
    if measure == "latency":
        return Stat(f"{letter}, median latency", format_number(result.p50_ms), "ms", tail)
    return Stat(f"{letter}, throughput", format_number(result.items_per_s), "items/s", tail)


def _accuracy_stats(report: Comparison) -> Iterator[Stat]:
    """Random outputs are left out: they say nothing about B."""
    if unlike := _beyond_measure(report):  # the others' figures would make B look right
        count = f"{len(unlike)} of {len(report.outputs)}"
        yield Stat("Outputs too unlike to measure", count, detail=unlike[0].note)
        return
    outputs = [output for output in report.outputs if output.agreement != "random"]
    if errors := [output.max_error for output in outputs if output.max_error is not None]:
        yield Stat("Largest error", wording.format_error(max(errors)), detail="of B from A")
    if cosines := [output.cosine for output in outputs if output.cosine is not None]:
        yield Stat("Lowest cosine", wording.format_cosine(min(cosines)), detail="1 is the same")


def _ratios(report: Comparison) -> Iterator[Chart]:
    intervals = [Interval(row.name, row.ratio, row.verdict) for row in report.rows]
    for index, (title, part) in enumerate(in_charts("B against A", intervals)):
        caption = "" if index else how_to_read(report.confidence)
        yield Chart(title, draw_ratios(part, "B's time over A's"), caption)


def _distributions(report: Comparison) -> Iterator[Chart]:
    for index, row in enumerate(report.rows):
        sides = [Samples("A", row.a.samples_ms, BLUE), Samples("B", row.b.samples_ms, ORANGE)]
        yield Chart(row.name, draw_distributions(sides), "" if index else HOW_TO_READ)


def _speed(report: Comparison) -> Table:
    headers = wording.timing_headers(report)
    return Table(
        headers[:2], headers[2:], [wording.timing_cells(report, row) for row in report.rows]
    )


def _accuracy(report: Comparison) -> Section:
    headers, outputs = wording.ACCURACY_HEADERS, report.outputs
    tones: dict[int, Tone] = {
        index: "warning" for index, output in enumerate(outputs) if output.agreement == "differs"
    }
    table = Table(headers[:3], headers[3:], list(map(wording.accuracy_cells, outputs)), tones=tones)
    return Section("Accuracy", table=table, facts={"Notes": wording.accuracy_notes(report)})


def _side(side: Side, report: Comparison) -> dict[str, Sequence[str]]:
    return {
        "Model": [side.model.path],
        "SHA-256": [side.model.sha256],
        "Provider": common.describe_provider(side),
        "Options": wording.describe_side_options(side),
        # A saved report may come from another machine.
        "Machine": [] if report.paired else [common.describe_machine(side.environment)],
    }
