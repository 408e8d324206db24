"""The blocks that a report is laid out in, for the text, Markdown and HTML renderers.

Every string is plain text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from itertools import compress
from typing import Any, Literal, NamedTuple, Self, TypeAlias

Tone: TypeAlias = Literal["plain", "muted", "good", "warning", "bad"]


class View(Flag):
    """The renderers that show a fact or a column."""

    TEXT = auto()
    MARKDOWN = auto()
    HTML = auto()
    ALL = TEXT | MARKDOWN | HTML


@dataclass(frozen=True)
class LabelledText:
    """One paragraph or several beside a label. A fact without any text is left out."""

    label: str
    text: str | Sequence[str] | None
    tone: Tone = "plain"
    views: View = View.ALL
    label_in: Mapping[View, str] = field(default_factory=dict)
    wrap: bool = True
    """False for a line to paste into a shell."""

    @property
    def paragraphs(self) -> list[str]:
        return list(filter(None, [self.text] if isinstance(self.text, str) else self.text or ()))


class Note(LabelledText):
    """A fact that must be read with the conclusion. HTML puts it at the top of the page."""


class Column(NamedTuple):
    header: str
    kind: Literal["word", "name", "number", "remark"] = "word"
    """Markdown sets a name as code. HTML gives a remark room to wrap."""
    views: View = View.ALL
    is_optional: bool = False
    """Whether it is left out if it has a dash in every row."""


def numbers(*headers: str, is_optional: bool = False) -> list[Column]:
    return [Column(header, "number", is_optional=is_optional) for header in headers]


class Listing(str):
    """A table cell that lists several things. The terminal cuts a long one short."""


@dataclass(frozen=True)
class Table:
    """A table without rows is left out."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    tones: Mapping[int, Tone] = field(default_factory=dict)
    """The rows that HTML highlights, by index."""
    views: View = View.ALL

    def select(self, view: View) -> Self:
        shown = [
            view in column.views and not (column.is_optional and set(cells) == {"-"})
            for column, *cells in zip(self.columns, *self.rows, strict=True)
        ]
        rows = [list(compress(row, shown)) for row in self.rows]
        return replace(self, columns=list(compress(self.columns, shown)), rows=rows)


class Chart(NamedTuple):
    """Only HTML shows it."""

    title: str
    draw: Callable[[Any], None]
    """Draws it on the axes of a matplotlib figure."""
    caption: str = ""


class Stat(NamedTuple):
    """A headline figure of the HTML page."""

    label: str
    value: str
    unit: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Section:
    """Text sets a section's blocks between blank lines. Only HTML uses the other fields."""

    title: str
    blocks: Sequence[LabelledText | Table | Chart]
    lead: str = ""
    tone: Tone = "plain"
    """The tone of its plain notes. A section that is not plain comes before other tables."""

    def select(self, view: View) -> Iterator[LabelledText | Table]:
        """The facts and tables as `view` shows them."""
        for block in self.blocks:
            if isinstance(block, Table) and block.rows and view in block.views:
                yield block.select(view)
            elif isinstance(block, LabelledText) and block.paragraphs and view in block.views:
                yield replace(block, label=block.label_in.get(view, block.label))


@dataclass(frozen=True)
class Page:
    """Sections in the terminal's order, and the headline that HTML and Markdown start with."""

    sections: Sequence[Section]
    conclusion: str = ""
    tone: Tone = "plain"
    subjects: Sequence[str] = ()
    """What was measured."""
    stats: Sequence[Stat] = ()
