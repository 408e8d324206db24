"""The blocks that a report is laid out in, for the text, Markdown and HTML renderers.

Every string is plain text, except a Chart's `svg`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from itertools import compress
from typing import Literal, NamedTuple, Self, TypeAlias

Tone: TypeAlias = Literal["plain", "muted", "good", "warning", "bad"]


class View(Flag):
    """The renderers that show a fact or a column."""

    TEXT = auto()
    MARKDOWN = auto()
    HTML = auto()
    ALL = TEXT | MARKDOWN | HTML


@dataclass(frozen=True)
class LabelledText:
    """Paragraphs beside a label. A fact without paragraphs is left out."""

    label: str
    paragraphs: Sequence[str]
    tone: Tone = "plain"
    views: View = View.ALL
    label_in: Mapping[View, str] = field(default_factory=dict)
    wrap: bool = True
    """False for a line to paste into a shell."""


class Note(LabelledText):
    """A fact that must be read with the conclusion. HTML puts it at the top of the page."""


class Column(NamedTuple):
    header: str
    kind: Literal["word", "name", "number", "remark"] = "word"
    """Markdown sets a name as code. HTML gives a remark room to wrap."""
    views: View = View.ALL


def numbers(*headers: str) -> list[Column]:
    return [Column(header, "number") for header in headers]


class Listing(str):
    """A table cell that lists several things. The terminal cuts a long one short."""


@dataclass(frozen=True)
class Table:
    """A table without rows is left out, except from the views in `when_empty`."""

    columns: Sequence[Column]
    rows: Sequence[Sequence[str]]
    tones: Mapping[int, Tone] = field(default_factory=dict)
    """The rows that HTML highlights, by index."""
    when_empty: View = ~View.ALL
    views: View = View.ALL

    def select(self, view: View) -> Self:
        shown = [view in column.views for column in self.columns]
        rows = [list(compress(row, shown)) for row in self.rows]
        return replace(self, columns=list(compress(self.columns, shown)), rows=rows)


class Chart(NamedTuple):
    title: str
    svg: str
    caption: str = ""


@dataclass(frozen=True)
class Stat:
    """A headline figure of the HTML page."""

    label: str
    value: str
    unit: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Section:
    """Text sets a section's blocks between blank lines. Only HTML uses the other fields."""

    title: str
    blocks: Sequence[LabelledText | Table] = ()
    charts: Callable[[], Iterable[Chart]] = tuple
    """Draws the charts, which needs matplotlib."""
    lead: str = ""
    tone: Tone = "plain"
    """The tone of its plain notes. A section that is not plain comes before other tables."""

    def select(self, view: View) -> Iterator[LabelledText | Table]:
        """The blocks as `view` shows them."""
        for block in self.blocks:
            if isinstance(block, Table):
                if view in block.views and (block.rows or view in block.when_empty):
                    yield block.select(view)
            elif block.paragraphs and view in block.views:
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
