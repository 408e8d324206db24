"""The page of `ortkit tune`."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ortkit._util.text import format_number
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
from ortkit.report.charts.canvas import BLUE, GREEN, INK
from ortkit.report.charts.plots import Point, draw_points
from ortkit.report.charts.ratios import Interval, draw_ratios, how_to_read
from ortkit.report.charts.rows import Bar, draw_bars
from ortkit.report.formats.tune import Timings, Tuning
from ortkit.report.pages import common
from ortkit.report.wording import format_options
from ortkit.timing.ratio import CONFIDENCE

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
    untried = LabelledText("Untried", ["; ".join(report.untried)] if report.untried else [])
    return Page(
        [
            Section("Set-up", _set_up(report)),
            common.inputs_section(report.inputs, report.guesses, report.shapes),
            Section(
                "Search", charts=lambda: [*_scatter(report), *_ratio(report), *_fastest(report)]
            ),
            Section("Candidates", [_candidates(report)], lead="In the order that they were tried."),
            Section("Not tried", [LabelledText("Reasons", reasons, views=View.TEXT), untried]),
            Section("Confirmation", list(_confirmation(report))),
            Section("Result", [*_result(report, saved), *common.problems(report)]),
        ],
        *_conclusion(report),
        subjects=[f"{report.model.path}, tuned for {report.objective}"],
        stats=_stats(report),
    )


def _set_up(report: Tuning) -> list[LabelledText]:
    limit = f" with a p99 of at most {report.max_p99_ms:g} ms" if report.max_p99_ms else ""
    took = f"took {report.elapsed_s:.0f} s of {report.budget_s:g}"
    return [
        *common.model_facts(report.model),
        LabelledText("Machine", [common.describe_machine(report.environment)]),
        LabelledText("Goal", [f"{report.objective}{limit}; {took}"]),
        LabelledText(
            "Left out", common.describe_passed_over(report.passed_over, report.not_installed)
        ),
    ]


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
    return Table(_COLUMNS, rows, tones, when_empty=View.TEXT)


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
    yield Note("Result", [report.summary])
    yield Note("Options", [format_options(chosen)])
    yield LabelledText(
        "Saved", [str(saved or "Nothing. To keep them: --output FILE.toml")], views=View.TEXT
    )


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
    tried = Stat(
        "Candidates tried", f"{len(report.candidates):,}", detail=f"in {report.elapsed_s:.0f} s"
    )
    if report.winner is None:
        return [tried]
    if (confirmed := report.confirmation) is None:
        timings = report.candidates[report.winner].timings
        return [*_figures(timings), tried] if timings else [tried]
    if report.winner == 0:
        return [*_figures(confirmed.default), tried]
    pairs = zip(_figures(confirmed.challenger), _figures(confirmed.default), strict=True)
    return [*(replace(won, detail=f"default {default.value}") for won, default in pairs), tried]


def _figures(timings: Timings) -> list[Stat]:
    return [
        Stat("Median latency", format_number(timings.p50_ms), "ms"),
        Stat("p99 latency", format_number(timings.p99_ms), "ms"),
        Stat("Throughput", format_number(timings.requests_per_s), "requests/s"),
    ]


def _scatter(report: Tuning) -> Iterator[Chart]:
    by_tail = report.max_p99_ms is not None or report.objective == "throughput"
    points = [
        Point(index, timings.p99_ms if by_tail else timings.p50_ms, timings.requests_per_s, role)
        for index, candidate in enumerate(report.candidates)
        if (timings := candidate.timings)
        for role in _roles(index, report.winner)
    ]
    if points:
        latency = f"{'p99' if by_tail else 'p50'} latency (ms)"
        svg = draw_points(points, latency, "throughput (requests/s)", report.max_p99_ms)
        caption = "Up and left is better. The numbers are those of the table below."
        yield Chart("Every candidate that was timed", svg, caption)


def _roles(index: int, winner: int | None) -> list[str]:
    held = {"default": index == 0, "winner": index == winner}
    return [role for role, holds in held.items() if holds] or ["other"]


def _ratio(report: Tuning) -> Iterator[Chart]:
    if confirmed := report.confirmation:
        label = report.candidates[confirmed.candidate].label
        interval = Interval(label, confirmed.ratio, confirmed.ratio.verdict)
        svg = draw_ratios([interval], "time for a request, over the default's")
        caption = f"{confirmed.rounds} rounds in new processes. {how_to_read(CONFIDENCE)}"
        yield Chart("The best against the default", svg, caption)


def _fastest(report: Tuning) -> Iterator[Chart]:
    colours = {0: INK, report.winner: GREEN}
    bars = [
        Bar(
            f"{index}. {each.label}", each.speedup, f"{each.speedup:.2f}x", colours.get(index, BLUE)
        )
        for index, each in enumerate(report.candidates)
        if each.speedup
    ]
    if len(bars) > 1:
        fastest = sorted(bars, key=lambda bar: -bar.value)[:_MOST_BARS]
        yield Chart("The fastest in the search", draw_bars(fastest, "speed, over the default's"))
