"""Renders a page for the terminal. No string is read as markup or as an escape sequence."""

import os
import textwrap
from collections.abc import Iterator

import rich.table
from rich.console import Console
from rich.text import Text

from ortkit._util.text import printable
from ortkit.report.blocks import LabelledText, Listing, Page, Table, View

_WIDEST_PROSE = 100
_WIDEST_LISTING = 40
_LABEL_WIDTH = 12
_STYLES = {"plain": "bold", "good": "green", "warning": "bold yellow", "bad": "bold red"}


def render(page: Page) -> str:
    """Wrapped to the width of stdout, and in colour if stdout shows colour."""
    console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
    width = max(min(console.width, _WIDEST_PROSE) - _LABEL_WIDTH, 20)
    console.width = 1000  # or rich would cut digits off to fit a table to a narrow terminal
    sections = []
    for section in page.sections:
        with console.capture() as captured:
            for block in section.select(View.TEXT):
                for part in [_table(block)] if isinstance(block, Table) else _lines(block, width):
                    console.print(part)
        sections.append(captured.get())
    return "\n".join(filter(None, sections)).rstrip("\n")


def _lines(fact: LabelledText, width: int) -> Iterator[Text]:
    label, hanging = fact.label, "  " if len(fact.paragraphs) > 1 else ""
    wrapper = textwrap.TextWrapper(width, subsequent_indent=hanging, break_on_hyphens=False)
    for paragraph in map(printable, fact.paragraphs):
        for line in wrapper.wrap(paragraph) if fact.wrap else [paragraph]:
            yield Text.assemble((f"{label:{_LABEL_WIDTH - 1}} ", _STYLES.get(fact.tone, "")), line)
            label = ""


def _table(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=None, pad_edge=False)
    for header, kind, *_ in table.columns:
        grid.add_column(header, no_wrap=True, justify="right" if kind == "number" else "left")
    for row in table.rows:
        grid.add_row(*map(_cell, row))
    return grid


def _cell(text: str) -> Text:
    if isinstance(text, Listing) and len(text) > _WIDEST_LISTING:
        text = f"{text[: _WIDEST_LISTING - 3]}..."
    return Text(printable(text))
