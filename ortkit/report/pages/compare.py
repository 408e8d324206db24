"""The page of `ortkit compare`."""

from collections.abc import Iterator, Sequence

from ortkit._util.text import format_number
from ortkit.report import charts
from ortkit.report.blocks import Chart, Column, Page, Section, Stat, Table, Tone, View, numbers
from ortkit.report.formats.bench import SAMPLES_NEEDED, Result
from ortkit.report.formats.compare import Comparison, Measure, Row, Side
from ortkit.report.pages import common
from ortkit.report.pages import compare_accuracy as accuracy
from ortkit.report.pages import compare_causes as causes
from ortkit.report.wording import format_interval, format_ratio

_SENTENCES = {
    "faster": "B is faster than A",
    "slower": "B is slower than A",
    "same": "B is as fast as A",
    "inconclusive": "The timings cannot tell B from A",
}


def compose(report: Comparison) -> Page:
    speed = [_conclusion(report.rows)] if report.rows or not report.located else []
    conclusion = " ".join([*speed, *accuracy.conclusions(report), *causes.conclusions(report)])
    verdict = common.facts({"Verdict": conclusion}, View.TEXT)
    notes = [*verdict, *accuracy.notes(report), *common.problems(report, report.failures)]
    return Page(
        [
            _set_up(report),
            common.inputs_section(report.inputs, report.guesses),
            Section("Speed", [_speed(report), *_charts(report)]),
            *accuracy.sections(report.outputs, report.metric),
            Section("Verdict", notes),
            *causes.sections(report),
        ],
        conclusion,
        _tone(report),
        subjects=[f"A: {report.a.label}", f"B: {report.b.label}"],
        stats=[*_speed_stats(report), *accuracy.stats(report.outputs)],
    )


def _set_up(report: Comparison) -> Section:
    """What the sides have in common is said once, so that what differs stands out."""
    a, b = _describe_side(report.a), _describe_side(report.b)
    digests = [f"A: {report.a.model.sha256}", f"B: {report.b.model.sha256}"]
    sides = {
        "A": [report.a.label, *(line for line in a if line not in b)],
        "B": [report.b.label, *(line for line in b if line not in a)],
        "Both": [line for line in a if line in b],
    }
    facts = common.facts(sides) + common.facts({"SHA-256": digests}, View.HTML)
    if report.paired and report.rows:
        rounds, callers = len(report.rows[0].a.round_sizes), report.settings["callers"]
        under = f" under {callers} callers" if report.measure == "throughput" else ""
        method = f"{report.measure}{under}; rounds in turn, each newly loaded: {rounds}"
        facts += common.facts({"Method": method})
    return Section("Set-up", facts)


def _describe_side(side: Side) -> list[str]:
    return [
        "" if side.model.path in side.label else side.model.path,
        *common.describe_provider(side),
        *common.describe_options(side),
        common.describe_machine(side.environment),
    ]


def _speed(report: Comparison) -> Table:
    by_latency = report.measure == "latency"
    unit = "p50 ms" if by_latency else "items/s"
    headers = (f"A {unit}", f"B {unit}", "time B/A", f"{report.confidence:.0%} interval")
    rows = []
    for row in report.rows:
        figures = (side.p50_ms if by_latency else side.items_per_s for side in (row.a, row.b))
        ratio = (format_ratio(row.ratio.value), format_interval(row.ratio))
        rows.append([row.name, row.verdict, *map(format_number, figures), *ratio])
    return Table([Column("case", "name"), Column("verdict"), *numbers(*headers)], rows)


def _conclusion(rows: Sequence[Row]) -> str:
    if len(rows) == 1:
        sentence, ratio = _SENTENCES[rows[0].verdict], rows[0].ratio
        times, interval = format_ratio(ratio.value), format_interval(ratio)
        return f"{sentence}: it takes {times} times as long ({interval})."
    verdicts = [row.verdict for row in rows]
    counts = ", ".join(f"{verdicts.count(each)} {each}" for each in _SENTENCES if each in verdicts)
    return f"B against A in {len(rows)} cases: {counts}." if rows else "Nothing was timed."


def _tone(report: Comparison) -> Tone:
    verdicts = {row.verdict for row in report.rows}
    if report.failed or verdicts == {"slower"}:
        return "bad"
    if accuracy.is_in_doubt(report):
        return "warning"
    return "good" if verdicts == {"faster"} else "plain"


def _speed_stats(report: Comparison) -> list[Stat]:
    """Both sides' figures for a single case, or else B's best and worst cases."""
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
    has_tail = result.iterations >= SAMPLES_NEEDED["p99"]
    tail = f"p99 {format_number(result.p99_ms)} ms" if has_tail else f"of {result.iterations} timed"
    if measure == "latency":
        return Stat(f"{letter}, median latency", format_number(result.p50_ms), "ms", tail)
    return Stat(f"{letter}, throughput", format_number(result.items_per_s), "items/s", tail)


def _charts(report: Comparison) -> Iterator[Chart]:
    ratios = [(row.name, row.ratio, row.verdict) for row in report.rows]
    yield from charts.ratios("B against A", ratios, "B's time over A's", report.confidence)
    for index, row in enumerate(report.rows):
        sides = [("A", row.a.samples_ms, charts.BLUE), ("B", row.b.samples_ms, charts.ORANGE)]
        yield from charts.histograms(row.name, sides, "" if index else charts.ABOUT_HISTOGRAMS)
