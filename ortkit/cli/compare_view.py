"""A comparison, laid out for a terminal or for a pull request."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortkit.cli.console import Page, print_text
from ortkit.report import markdown
from ortkit.report.wording import common
from ortkit.report.wording import compare as wording

if TYPE_CHECKING:
    from ortkit.report.formats.compare import Comparison, Side

_TIMING_LABELS, _ACCURACY_LABELS = 2, 3  # the leading columns that hold words


def print_comparison(comparison: Comparison) -> None:
    page = Page()
    for label, facts in _set_up(comparison).items():
        page.field(label, facts)
    page.gap()
    page.field("Inputs", common.describe_inputs(comparison.inputs))
    page.field("Guesses", comparison.guesses)
    page.gap()
    if comparison.rows:
        rows = [wording.timing_cells(comparison, row) for row in comparison.rows]
        page.table(*_split(wording.timing_headers(comparison), _TIMING_LABELS), rows)
    page.gap()
    if comparison.outputs:
        rows = [wording.accuracy_cells(output) for output in comparison.outputs]
        page.table(*_split(wording.ACCURACY_HEADERS, _ACCURACY_LABELS), rows)
    page.gap()
    page.field("Verdict", [wording.headline(comparison)])
    page.field("Outputs", wording.accuracy_notes(comparison))
    page.field("Warnings", comparison.warnings, "bold yellow")
    page.field("Failed", comparison.failures, "bold red")
    page.field("Incomplete", _stop_reason(comparison), "bold red")
    page.print()


def print_markdown(comparison: Comparison) -> None:
    problems = {"Failed": comparison.failures, "Incomplete": _stop_reason(comparison)}
    remarks = {
        "Output": wording.accuracy_notes(comparison),
        "Warning": comparison.warnings,
        **{label: ["; ".join(facts)] for label, facts in _set_up(comparison).items() if facts},
    }
    blocks = (
        f"**{markdown.prose(wording.headline(comparison))}**",
        markdown.bullets(problems),
        _timing_table(comparison),
        _accuracy_table(comparison),
        markdown.bullets(remarks),
        markdown.code(comparison.command) if comparison.command else "",
    )
    print_text("\n\n".join(filter(None, blocks)))


def _timing_table(comparison: Comparison) -> str:
    cells = (wording.timing_cells(comparison, row) for row in comparison.rows)
    rows = [[markdown.code(name), *rest] for name, *rest in cells]
    headers = _split(wording.timing_headers(comparison), _TIMING_LABELS)
    return markdown.table(*headers, rows) if rows else ""


def _accuracy_table(comparison: Comparison) -> str:
    cells = map(wording.accuracy_cells, comparison.outputs)
    rows = [[markdown.code(name), markdown.code(case), *rest] for name, case, *rest in cells]
    return markdown.table(*_split(wording.ACCURACY_HEADERS, _ACCURACY_LABELS), rows) if rows else ""


def _set_up(comparison: Comparison) -> dict[str, list[str]]:
    """What the sides have in common is said once, so that what differs stands out."""
    a, b = _facts(comparison.a), _facts(comparison.b)
    return {
        "A": [comparison.a.label, *(fact for fact in a if fact not in b)],
        "B": [comparison.b.label, *(fact for fact in b if fact not in a)],
        "Both": [fact for fact in a if fact in b],
        "Method": wording.describe_method(comparison),
    }


def _facts(side: Side) -> list[str]:
    facts = (
        "" if side.model.path in side.label else side.model.path,
        *common.describe_provider(side),
        *wording.describe_side_options(side),
        common.describe_machine(side.environment),
    )
    return list(filter(None, facts))


def _stop_reason(comparison: Comparison) -> list[str]:
    return [comparison.stop_reason] if comparison.stop_reason else []


def _split(headers: tuple[str, ...], labels: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return headers[:labels], headers[labels:]
