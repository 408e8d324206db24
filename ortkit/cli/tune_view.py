"""A tuning, laid out for people."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ortkit._text import format_number
from ortkit.bench import wording
from ortkit.cli.console import Page

if TYPE_CHECKING:
    from ortkit.bench.tuning.report import Candidate, Timings, Tuning

_NUMBERS = ("callers", "p50 ms", "p99 ms", "requests/s")


def print_tuning(report: Tuning, saved: Path | None = None) -> None:
    page = Page()
    page.field("Model", [report.model.path])
    page.field("Machine", [wording.describe_machine(report.environment)])
    page.field("Goal", [_goal(report)])
    page.field("Left out", wording.describe_passed_over(report.passed_over))
    page.gap()
    page.field("Inputs", wording.describe_inputs(report.inputs))
    page.field("Shapes", wording.describe_shapes(report))
    page.field("Guesses", report.guesses)
    page.gap()
    numbered = list(enumerate(report.candidates))
    page.table(
        ("#", "candidate", "outcome"),
        (*_NUMBERS, "speed-up"),
        [_row(number, candidate) for number, candidate in numbered],
    )
    page.gap()
    page.field("Reasons", [f"#{number}: {each.reason}" for number, each in numbered if each.reason])
    page.field("Untried", ["; ".join(report.untried)] if report.untried else [])
    page.gap()
    if confirmation := report.confirmation:
        sides = {
            "default": confirmation.default,
            f"#{confirmation.candidate}": confirmation.challenger,
        }
        rows = [[name, *_cells(timings)] for name, timings in sides.items()]
        page.table((f"confirmed in {confirmation.rounds} rounds",), _NUMBERS, rows)
        page.gap()
    if report.winner is not None:
        options = report.candidates[report.winner].options
        shown = {"provider": options["provider"], **wording.notable_options(options)}
        page.field("Result", [report.summary])
        page.field("Options", [wording.format_options(shown)])
        page.field("Saved", [str(saved) if saved else "Nothing. To keep them: --output FILE.toml"])
    page.field("Warnings", report.warnings, "bold yellow")
    page.field("Incomplete", [report.stop_reason] if report.stop_reason else [], "bold red")
    page.print()


def _goal(report: Tuning) -> str:
    limit = f" with a p99 of at most {report.max_p99_ms:g} ms" if report.max_p99_ms else ""
    return f"{report.objective}{limit}; took {report.elapsed_s:.0f} s of {report.budget_s:g}"


def _row(number: int, candidate: Candidate) -> list[str]:
    speedup = "" if candidate.speedup is None else f"{candidate.speedup:.2f}x"
    status = "" if candidate.status == "default" else candidate.status
    return [str(number), candidate.label, status, *_cells(candidate.timings), speedup]


def _cells(timings: Timings | None) -> list[str]:
    if timings is None:
        return [""] * len(_NUMBERS)
    numbers = (timings.p50_ms, timings.p99_ms, timings.requests_per_s)
    return [str(timings.callers), *map(format_number, numbers)]
