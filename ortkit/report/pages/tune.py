"""The page of `ortkit tune`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ortkit._util.text import format_number
from ortkit.report.blocks import Chart, Note, Page, Section, Stat, Table, Tone
from ortkit.report.charts.bars import Bar, draw_bars
from ortkit.report.charts.candidates import Point, Role, draw_candidates
from ortkit.report.charts.canvas import BLUE, GREEN, INK
from ortkit.report.charts.ratios import Interval, draw_ratios, how_to_read
from ortkit.report.formats.tune import Candidate, Timings, Tuning
from ortkit.report.wording import common
from ortkit.report.wording import tune as wording
from ortkit.timing.ratio import CONFIDENCE

_FAULTS = ("mismatch", "failed", "crashed", "hung")
_MOST_BARS = 5


def compose(report: Tuning) -> Page:
    conclusion, tone = _conclusion(report)
    return Page(
        subjects=[f"{report.model.path}, tuned for {report.objective}"],
        conclusion=conclusion,
        tone=tone,
        stats=_stats(report),
        notes=[
            Note("Outcome", [report.summary] if report.summary else []),
            Note("Options", wording.describe_choice(report)),
        ],
        sections=[
            Section(
                "Search", charts=[*_scatter(report), *_confirmation(report), *_fastest(report)]
            ),
            Section("Candidates", "In the order that they were tried.", table=_table(report)),
            Section("Set-up", facts=_set_up(report)),
        ],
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
        svg = draw_candidates(points, "p99" if by_tail else "p50", report.max_p99_ms)
        caption = "Up and left is better. The numbers are those of the table below."
        yield Chart("Every candidate that was timed", svg, caption)


def _roles(index: int, winner: int | None) -> list[Role]:
    held: dict[Role, bool] = {"default": index == 0, "winner": index == winner}
    return [role for role, holds in held.items() if holds] or ["other"]


def _confirmation(report: Tuning) -> Iterator[Chart]:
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


def _table(report: Tuning) -> Table:
    tones: dict[int, Tone] = {
        index: "bad" for index, each in enumerate(report.candidates) if each.status in _FAULTS
    }
    if report.winner is not None:
        tones[report.winner] = "good"
    rows = [
        _row(index, candidate, index == report.winner)
        for index, candidate in enumerate(report.candidates)
    ]
    return Table(("candidate",), wording.CANDIDATE_HEADERS, rows, ("outcome",), tones)


def _row(index: int, candidate: Candidate, won: bool) -> list[str]:
    outcome = ": ".join(filter(None, ["winner" if won else candidate.status, candidate.reason]))
    return [f"{index}. {candidate.label}", *wording.candidate_cells(candidate), outcome]


def _set_up(report: Tuning) -> dict[str, Sequence[str]]:
    return {
        "Model": [report.model.path],
        "SHA-256": [report.model.sha256],
        "Goal": [wording.describe_goal(report)],
        "Left out": common.describe_passed_over(report.passed_over),
        "Untried": wording.describe_untried(report),
        "Inputs": common.describe_inputs(report.inputs),
        "Shapes": common.describe_shapes(report),
        "Guesses": report.guesses,
    }
