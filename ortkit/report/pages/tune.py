"""The page of `ortkit tune`."""

from collections.abc import Iterator
from pathlib import Path

from ortkit._util.text import format_number
from ortkit.report import charts
from ortkit.report.blocks import (
    Chart,
    Column,
    LabelledText,
    Note,
    Page,
    Section,
    Stat,
    Table,
    Tone,
    View,
    numbers,
)
from ortkit.report.formats.tune import Timings, Tuning
from ortkit.report.pages import common
from ortkit.report.wording import format_options

_FAULTS = ("mismatch", "failed", "crashed", "hung")
_MOST_BARS = 5
_TIMINGS = numbers("callers", "p50 ms", "p99 ms", "requests/s")
# The terminal keeps rows short: it names a candidate by its one change, and lists reasons below.
_COLUMNS = (
    *(Column(header, views=View.TEXT) for header in ("#", "candidate", "outcome")),
    Column("candidate", "name", ~View.TEXT),
    *_TIMINGS,
    *numbers("speed-up"),
    Column("outcome", "remark", ~View.TEXT),
)


def compose(report: Tuning, saved: Path | None = None) -> Page:
    """`saved` is the file that the winning options were written to."""
    numbered = enumerate(report.candidates)
    reasons = [f"#{index}: {each.reason}" for index, each in numbered if each.reason]
    untried = LabelledText("Untried", "; ".join(report.untried))
    took = f"in {report.elapsed_s:.0f} s"
    return Page(
        [
            _set_up(report),
            common.inputs_section(report.inputs, report.guesses, report.shapes),
            Section("Search", [*_scatter(report), *_ratio(report), *_fastest(report)]),
            Section("Candidates", [_candidates(report)], lead="In the order that they were tried."),
            Section("Not tried", [LabelledText("Reasons", reasons, views=View.TEXT), untried]),
            Section("Confirmation", list(_confirmation(report))),
            Section("Result", [*_result(report, saved), *common.problems(report)]),
        ],
        *_conclusion(report),
        subjects=[f"{report.model.path}, tuned for {report.objective}"],
        stats=[*_stats(report), Stat("Candidates tried", f"{len(report.candidates):,}", "", took)],
    )


def _set_up(report: Tuning) -> Section:
    limit = f" with a p99 of at most {report.max_p99_ms:g} ms" if report.max_p99_ms else ""
    took = f"took {report.elapsed_s:.0f} s of {report.budget_s:g}"
    facts = {
        "Machine": common.describe_machine(report.environment),
        "Goal": f"{report.objective}{limit}; {took}",
        "Left out": common.describe_passed_over(report.passed_over, report.not_installed),
    }
    return common.set_up(report.model, facts)


def _candidates(report: Tuning) -> Table:
    rows, tones = [], dict[int, Tone]()
    for index, each in enumerate(report.candidates):
        won = index == report.winner
        if won or each.status in _FAULTS:
            tones[index] = "good" if won else "bad"
        change = (f"#{each.against} + {each.change}", each.status)
        brief = (str(index), *((each.label, "") if each.against is None else change))
        speedup = "" if each.speedup is None else f"{each.speedup:.2f}x"
        outcome = ": ".join(filter(None, ["winner" if won else each.status, each.reason]))
        rows.append([*brief, f"{index}. {each.label}", *_cells(each.timings), speedup, outcome])
    return Table(_COLUMNS, rows, tones)


def _confirmation(report: Tuning) -> Iterator[Table]:
    if run := report.confirmation:
        rows = [["default", *_cells(run.default)], [f"#{run.candidate}", *_cells(run.challenger)]]
        yield Table([Column(f"paired run of {run.rounds} rounds"), *_TIMINGS], rows)


def _cells(timings: Timings | None) -> list[str]:
    if timings is None:
        return [""] * len(_TIMINGS)
    figures = (timings.p50_ms, timings.p99_ms, timings.requests_per_s)
    return [str(timings.callers), *map(format_number, figures)]


def _result(report: Tuning, saved: Path | None) -> Iterator[LabelledText]:
    if report.winner is None:
        return
    options = report.candidates[report.winner].options
    chosen = {"provider": options["provider"], **common.notable_options(options)}
    yield Note("Result", report.summary)
    yield Note("Options", format_options(chosen))
    where = str(saved or "Nothing. To keep them: --output FILE.toml")
    yield LabelledText("Saved", where, views=View.TEXT)


def _conclusion(report: Tuning) -> tuple[str, Tone]:
    if report.winner is None:
        return "No options were chosen", "plain"
    if report.within_limit is False:
        return f"No options kept p99 within {report.max_p99_ms:g} ms", "bad"
    if report.confirmation is None:
        return "The default stands", "plain"
    if report.winner == 0:
        return "The default wins", "plain"
    speed = 1 / report.confirmation.ratio.value
    return f"The tuned options have {speed:.2f}x the default's speed", "good"


def _stats(report: Tuning) -> list[Stat]:
    """The winner's figures, from the confirmation where there was one."""
    if report.winner is None:
        return []
    if (confirmed := report.confirmation) is None:
        timings = report.candidates[report.winner].timings
        return _figures(timings) if timings else []
    if report.winner == 0:
        return _figures(confirmed.default)
    pairs = zip(_figures(confirmed.challenger), _figures(confirmed.default), strict=True)
    return [won._replace(detail=f"default {default.value}") for won, default in pairs]


def _figures(timings: Timings) -> list[Stat]:
    return [
        Stat("Median latency", format_number(timings.p50_ms), "ms"),
        Stat("p99 latency", format_number(timings.p99_ms), "ms"),
        Stat("Throughput", format_number(timings.requests_per_s), "requests/s"),
    ]


def _scatter(report: Tuning) -> list[Chart]:
    by_tail = report.max_p99_ms is not None or report.objective == "throughput"
    marked = {"default": 0, "winner": report.winner}
    points = [
        charts.Point(index, timed.p99_ms if by_tail else timed.p50_ms, timed.requests_per_s, role)
        for index, candidate in enumerate(report.candidates)
        if (timed := candidate.timings)
        for role in [role for role in marked if marked[role] == index] or ["other"]
    ]
    axes = f"{'p99' if by_tail else 'p50'} latency (ms)", "throughput (requests/s)"
    title = "Every candidate that was timed"
    caption = "Up and left is better. The numbers are those of the table below."
    return charts.scatter(title, points, *axes, caption, report.max_p99_ms)


def _ratio(report: Tuning) -> Iterator[Chart]:
    if run := report.confirmation:
        row = report.candidates[run.candidate].label, run.ratio, run.ratio.verdict
        across = "time for a request, over the default's"
        remark = f"{run.rounds} rounds in new processes. "
        yield from charts.ratios("The best against the default", [row], across, remark=remark)


def _fastest(report: Tuning) -> list[Chart]:
    colours = {0: charts.INK, report.winner: charts.GREEN}
    bars = [
        charts.Bar(f"{n}. {each.label}", f"{speed:.2f}x", speed, colours.get(n, charts.BLUE))
        for n, each in enumerate(report.candidates)
        if (speed := each.speedup)
    ]
    fastest = sorted(bars, key=lambda bar: -bar.value)[:_MOST_BARS] if len(bars) > 1 else []
    return charts.bars("The fastest in the search", fastest, "speed, over the default's")
