"""A benchmark report, laid out for people."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit.cli.console import Page
from ortkit.report.wording import common as wording

if TYPE_CHECKING:
    from ortkit.report.formats.bench import Report


def print_report(report: Report) -> None:
    page = Page()
    page.field("Model", [report.model.path])
    page.field("Provider", wording.describe_provider(report))
    page.field("Options", wording.describe_options(report))
    page.field("Machine", [wording.describe_machine(report.environment)])
    page.field("Start-up", [wording.describe_start_up(report)])
    page.gap()
    page.field("Inputs", wording.describe_inputs(report.inputs))
    page.field("Shapes", wording.describe_shapes(report))
    page.field("Guesses", report.guesses)
    page.gap()
    if report.results:
        rows = [wording.result_row(result) for result in report.results]
        page.table(wording.RESULT_LABELS, wording.RESULT_NUMBERS, rows)
    page.gap()
    for finding in report.findings:
        page.field(finding.scenario, [finding.summary], "bold red" if finding.failed else "bold")
    page.field("Skipped", wording.describe_skips(report.skipped), "bold yellow")
    page.field("Warnings", report.warnings, "bold yellow")
    page.field("Incomplete", [report.stop_reason] if report.stop_reason else [], "bold red")
    page.print()
