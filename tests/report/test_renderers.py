"""One layout through the text and Markdown renderers. test_pages.py covers HTML."""

from pathlib import Path

import pytest

import sample_reports as reports
from isolation import run_isolated
from ortkit.report import markdown, text
from ortkit.report.blocks import (
    Chart,
    Column,
    LabelledText,
    Listing,
    Note,
    Page,
    Section,
    Table,
    View,
    numbers,
)
from ortkit.report.pages import lay_out

STORED = Path(__file__).parents[1] / "stored"
COLUMNS = [Column("node", "name"), Column("why", "remark", View.HTML), *numbers("ms")]
PAGE = Page(
    [
        Section(
            "Set-up",
            [LabelledText("Model", ["a", "b"]), LabelledText("Digest", ["ab"], views=View.HTML)],
        ),
        Section("Empty", [LabelledText("Guesses", []), Table(COLUMNS, [])]),
        Section("Charts", [Chart("Times", lambda axes: pytest.fail("A chart was drawn."))]),
        Section("Nodes", [Table(COLUMNS, [["Add", "slow", "1.00"]])]),
        Section("Notes", [Note("Warnings", ["Noisy."], label_in={View.MARKDOWN: "Warning"})]),
        Section("Problems", [Note("Failed", ["Too slow."], "bad")]),
    ],
    "B is slower.",
)


@pytest.fixture(autouse=True)
def narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "32")
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def test_text_keeps_the_order_and_leaves_out_what_is_empty_or_for_html():
    assert text.render(PAGE).split("\n\n") == [
        "Model       a\n            b",
        "node    ms\nAdd   1.00",
        "Warnings    Noisy.",
        "Failed      Too slow.",
    ]


def test_markdown_leads_with_the_conclusion_and_failures():
    assert markdown.render(PAGE, "ortkit compare").split("\n\n") == [
        "**B is slower.**",
        "- **Failed:** Too slow.",
        "| node | ms |\n| :-- | --: |\n| `Add` | 1.00 |",
        "- **Warning:** Noisy.\n- **Model:** a; b",
        "`ortkit compare`",
    ]


def test_a_narrow_terminal_wraps_prose_but_not_commands_or_rows():
    long = "word " * 9 + "end"
    table = Table([Column("x")], [[long], [Listing(long)]])
    blocks = [LabelledText("Prose", [long]), LabelledText("Command", [long], wrap=False), table]
    lines = [line.rstrip() for line in text.render(Page([Section("", blocks)])).splitlines()]
    assert max(map(len, lines[:3])) <= 32
    assert lines[3:] == [f"Command     {long}", "x", long, f"{long[:37]}..."]


@pytest.mark.parametrize("make", reports.EVERY_KIND)
def test_every_kind_of_report_renders_as_text_and_markdown(make):
    assert "Incomplete  Interrupted." in text.render(lay_out(reports.stopped(make)))
    assert "- **Warning:** Mind `@you.`" in markdown.render(lay_out(make("@you")), None)


def test_text_and_markdown_need_no_optional_library():
    paths = [str(path) for path in STORED.glob("*.json")]
    assert paths
    run_isolated(f"""
        sys.modules.update(matplotlib=None, jinja2=None)
        from ortkit.report import html, markdown, pages, reading, text
        for path in {paths!r}:
            page = pages.lay_out(reading.read_document(path))
            assert text.render(page) and markdown.render(page, None)
    """)
