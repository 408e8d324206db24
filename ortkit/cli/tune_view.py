"""A tuning, laid out for people."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ortkit.cli.console import Page
from ortkit.report.wording import common as wording
from ortkit.report.wording import tune as tuning

if TYPE_CHECKING:
    from ortkit.report.formats.tune import Candidate, Confirmation, Tuning


def print_tuning(report: Tuning, saved: Path | None = None) -> None:
    page = Page()
    page.field("Model", [report.model.path])
    page.field("Machine", [wording.describe_machine(report.environment)])
    page.field("Goal", [tuning.describe_goal(report)])
    page.field("Left out", wording.describe_passed_over(report.passed_over))
    page.gap()
    page.field("Inputs", wording.describe_inputs(report.inputs))
    page.field("Shapes", wording.describe_shapes(report))
    page.field("Guesses", report.guesses)
    page.gap()
    numbered = list(enumerate(report.candidates))
    page.table(
        ("#", "candidate", "outcome"),
        tuning.CANDIDATE_HEADERS,
        [_row(number, candidate) for number, candidate in numbered],
    )
    page.gap()
    page.field("Reasons", [f"#{number}: {each.reason}" for number, each in numbered if each.reason])
    page.field("Untried", tuning.describe_untried(report))
    page.gap()
    if report.confirmation:
        _add_confirmation(page, report.confirmation)
    if report.winner is not None:
        page.field("Result", [report.summary])
        page.field("Options", tuning.describe_choice(report))
        page.field("Saved", [str(saved) if saved else "Nothing. To keep them: --output FILE.toml"])
    page.field("Warnings", report.warnings, "bold yellow")
    page.field("Incomplete", [report.stop_reason] if report.stop_reason else [], "bold red")
    page.print()


def _row(number: int, candidate: Candidate) -> list[str]:
    if candidate.against is None:
        return [str(number), candidate.label, "", *tuning.candidate_cells(candidate)]
    name = f"#{candidate.against} + {candidate.change}"
    return [str(number), name, candidate.status, *tuning.candidate_cells(candidate)]


def _add_confirmation(page: Page, confirmation: Confirmation) -> None:
    rows = [
        ["default", *tuning.timing_cells(confirmation.default)],
        [f"#{confirmation.candidate}", *tuning.timing_cells(confirmation.challenger)],
    ]
    page.table((f"paired run of {confirmation.rounds} rounds",), tuning.TIMING_HEADERS, rows)
    page.gap()
