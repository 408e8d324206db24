"""The page of `ortkit tune`."""

from collections.abc import Iterator, Sequence

from ortkit._text import format_number
from ortkit.bench import wording
from ortkit.bench.html.blocks import Chart, Note, Page, Section, Stat, Table, Tone
from ortkit.bench.html.charts.candidates import Point, Role, draw_candidates
from ortkit.bench.html.charts.ratios import Interval, draw_ratios, how_to_read
from ortkit.bench.ratio import CONFIDENCE
from ortkit.bench.tuning.report import Candidate, Tuning

_FAULTS = ("mismatch", "failed", "crashed", "hung")


def compose(report: Tuning) -> Page:
    conclusion, tone = _conclusion(report)
    return Page(
        subject=f"{report.model.path}, tuned for {report.objective}",
        conclusion=conclusion,
        tone=tone,
        stats=list(_stats(report)),
        notes=[
            Note("Outcome", [report.summary] if report.summary else []),
            Note("Options", _chosen_options(report)),
        ],
        sections=[
            Section("Search", charts=[*_candidates_chart(report), *_confirmation_chart(report)]),
            Section("Candidates", "In the order that they were tried.", table=_table(report)),
            Section("Set-up", facts=_set_up(report)),
        ],
    )


def _conclusion(report: Tuning) -> tuple[str, Tone]:
    if report.winner is None:
        return "No options were chosen", "plain"
    if report.within_limit is False:
        return f"No options kept p99 within {report.max_p99_ms:g} ms", "bad"
    if report.winner == 0 or report.confirmation is None:
        return "The default wins", "plain"
    speed = 1 / report.confirmation.ratio.value
    return f"The tuned options have {speed:.2f}x the default's speed", "good"


def _stats(report: Tuning) -> Iterator[Stat]:
    """The winner's figures, from the confirmation where there was one."""
    if report.winner is not None:
        timings, default = report.candidates[report.winner].timings, None
        if confirmed := report.confirmation:
            timings = confirmed.challenger if report.winner else confirmed.default
            default = confirmed.default if report.winner else None
        for label, name, unit in _FIGURES if timings else ():
            before = f"default {format_number(getattr(default, name))}" if default else ""
            yield Stat(label, format_number(getattr(timings, name)), unit, before)
    spent = f"in {report.elapsed_s:.0f} s of {report.budget_s:g}"
    yield Stat("Candidates tried", f"{len(report.candidates):,}", detail=spent)


_FIGURES = (
    ("Median latency", "p50_ms", "ms"),
    ("p99 latency", "p99_ms", "ms"),
    ("Throughput", "requests_per_s", "requests/s"),
)


def _chosen_options(report: Tuning) -> list[str]:
    if report.winner is None:
        return []
    options = report.candidates[report.winner].options
    shown = {"provider": options.get("provider"), **wording.notable_options(options)}
    return [wording.format_options({k: v for k, v in shown.items() if v is not None})]


def _candidates_chart(report: Tuning) -> Iterator[Chart]:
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


def _confirmation_chart(report: Tuning) -> Iterator[Chart]:
    if confirmed := report.confirmation:
        label = report.candidates[confirmed.candidate].label
        interval = Interval(label, confirmed.ratio, confirmed.ratio.verdict)
        svg = draw_ratios([interval], "time for a request, over the default's")
        caption = f"{confirmed.rounds} rounds in new processes. {how_to_read(CONFIDENCE)}"
        yield Chart("The best against the default", svg, caption)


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
    numbers = ("p50 ms", "p99 ms", "requests/s", "speed")
    return Table(("#", "candidate"), numbers, rows, remarks=("outcome",), tones=tones)


def _row(index: int, candidate: Candidate, won: bool) -> list[str]:
    timings = candidate.timings
    numbers = [format_number(getattr(timings, name)) if timings else "" for _, name, _ in _FIGURES]
    speed = f"{candidate.speedup:.2f}x" if candidate.speedup else ""
    outcome = ": ".join(filter(None, ["winner" if won else candidate.status, candidate.reason]))
    return [str(index), candidate.label, *numbers, speed, outcome]


def _set_up(report: Tuning) -> dict[str, Sequence[str]]:
    return {
        "Model": [report.model.path],
        "SHA-256": [report.model.sha256],
        "Passed over": [f"{name}: {why}" for name, why in report.passed_over.items()],
        "Untried": report.untried,
        "Inputs": wording.describe_inputs(report.inputs),
        "Guesses": report.guesses,
    }
