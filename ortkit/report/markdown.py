"""Renders a page for a pull request, so that no string can become a link, a mention or markup.

GitHub finds mentions and addresses even in escaped text, so doubtful words are set as code.
"""

import re
from collections.abc import Iterable

from ortkit._util.text import printable
from ortkit.report.blocks import LabelledText, Note, Page, Table, View

# Words, numbers and flags, with the punctuation that prose puts around them.
_HARMLESS = re.compile(
    r"""[('"]*-*(?!www\.|gh-)[^\W_]+(([-_,'=/]|\.(?=\d)|e\+)[^\W_]+)*%?[)'".,:;?]*|-""",
    re.IGNORECASE,
)


def render(page: Page, command: str | None) -> str:
    """The conclusion and failures, then the tables, other notes, facts and the command."""
    blocks = [block for section in page.sections for block in section.select(View.MARKDOWN)]
    failures = [each for each in blocks if isinstance(each, Note) and each.tone == "bad"]
    notes = [each for each in blocks if isinstance(each, Note) and each.tone != "bad"]
    facts = [
        LabelledText(each.label, ["; ".join(each.paragraphs)])
        for each in blocks
        if type(each) is LabelledText
    ]
    parts = (
        f"**{prose(page.conclusion)}**",
        bullets(failures),
        *(table(each) for each in blocks if isinstance(each, Table)),
        bullets([*notes, *facts]),
        code(command) if command else "",
    )
    return "\n\n".join(filter(None, parts))


def code(text: str) -> str:
    text = printable(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    gap = " " if text.strip() and {text[0], text[-1]} & {"`", " "} else ""
    return f"{fence}{gap}{text}{gap}{fence}"


def prose(text: str) -> str:
    """Any word that Markdown could take for more than a word is set as code."""
    words = printable(text).split()
    return " ".join(word if _HARMLESS.fullmatch(word) else code(word) for word in words)


def table(block: Table) -> str:
    headers = [column.header for column in block.columns]
    rule = ["--:" if column.kind == "number" else ":--" for column in block.columns]
    escapes = [code if column.kind == "name" else prose for column in block.columns]
    rows = ([escape(cell) for escape, cell in zip(escapes, row, strict=True)] for row in block.rows)
    lines = ([cell.replace("|", r"\|") for cell in row] for row in (headers, rule, *rows))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def bullets(facts: Iterable[LabelledText]) -> str:
    """One bullet for each paragraph, under its fact's label."""
    return "\n".join(
        f"- **{each.label}:** {prose(text)}" for each in facts for text in each.paragraphs
    )
