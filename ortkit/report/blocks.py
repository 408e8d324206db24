"""The parts that a page is made of. Every string is plain text, except a Chart's `svg`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Tone: TypeAlias = Literal["plain", "good", "warning", "bad"]


@dataclass(frozen=True)
class Stat:
    """A headline figure."""

    label: str
    value: str
    unit: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Note:
    """Paragraphs that must be read with the conclusion. Without any, it is left out."""

    label: str
    paragraphs: Sequence[str]
    tone: Tone = "plain"


@dataclass(frozen=True)
class Chart:
    title: str
    svg: str
    caption: str = ""


@dataclass(frozen=True)
class Table:
    """Columns of words, then of numbers, then of remarks."""

    labels: Sequence[str]
    numbers: Sequence[str]
    rows: Sequence[Sequence[str]]
    remarks: Sequence[str] = ()
    tones: Mapping[int, Tone] = field(default_factory=dict)
    """The rows to pick out, by index."""


@dataclass(frozen=True)
class Section:
    """One that has only a title and a lead is left out."""

    title: str
    lead: str = ""
    charts: Sequence[Chart] = ()
    table: Table | None = None
    facts: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.charts or (self.table and self.table.rows) or any(self.facts.values()))


@dataclass(frozen=True)
class Page:
    """Warnings, the command and the environment are added to every page."""

    subjects: Sequence[str]
    """What was measured."""
    conclusion: str
    stats: Sequence[Stat] = ()
    notes: Sequence[Note] = ()
    sections: Sequence[Section] = ()
    tone: Tone = "plain"
