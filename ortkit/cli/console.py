"""Printing. Results go to stdout; progress and problems go to stderr."""

import io
import json
import os
import sys
import textwrap
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Self, TextIO

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ortkit._util.text import printable

_WIDEST_PROSE = 100
_LABEL_WIDTH = 12


def prepare_streams() -> None:
    """Spell out what a console's encoding lacks, where Python would raise."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def print_text(text: str) -> None:
    _write(sys.stdout, text + "\n")


def print_json(document: object) -> None:
    print_text(json.dumps(document, indent=2, allow_nan=False))


def print_problem(message: str) -> None:
    # Later lines are indented, so that a name with a newline cannot pose as other output.
    lines = "\n  ".join(printable(line) for line in message.split("\n"))
    _write(sys.stderr, f"ortkit: {lines}\n")


class Page:
    """Text for people. Every string is printed as it is: none is read as markup or escapes."""

    def __init__(self) -> None:
        self._console = Console(color_system=None if os.environ.get("NO_COLOR") else "auto")
        self._parts: list[RenderableType] = []

    def field(self, label: str, paragraphs: Iterable[str], style: str = "bold") -> None:
        """Paragraphs beside a label. Without any, the label is left out too."""
        width = max(min(self._console.width, _WIDEST_PROSE) - _LABEL_WIDTH, 20)
        paragraphs = list(paragraphs)
        hanging = "  " if len(paragraphs) > 1 else ""
        for paragraph in paragraphs:
            for line in textwrap.wrap(
                printable(paragraph), width, subsequent_indent=hanging, break_on_hyphens=False
            ):
                self._parts.append(Text.assemble((f"{label:{_LABEL_WIDTH - 1}} ", style), line))
                label = ""

    def command(self, label: str, line: str) -> None:
        """A line to paste into a shell, which is never wrapped."""
        self._parts.append(Text.assemble((f"{label:{_LABEL_WIDTH}}", "bold"), printable(line)))

    def table(self, labels: Sequence[str], numbers: Sequence[str], rows: list[list[str]]) -> None:
        """Columns of words, then columns of numbers."""
        table = Table(box=None, pad_edge=False)
        for header in labels:
            table.add_column(header, no_wrap=True)
        for header in numbers:
            table.add_column(header, no_wrap=True, justify="right")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        self._parts.append(table)

    def gap(self) -> None:
        """A blank line, unless there is one already."""
        if self._parts and self._parts[-1] != "":
            self._parts.append("")

    def print(self) -> None:
        # A narrow terminal may fold a row, but must not be given one with its digits cut off.
        self._console.width = 1000
        with self._console.capture() as captured:
            for part in self._parts:
                self._console.print(part)
        print_text(captured.get().rstrip("\n"))


class Progress:
    """One line that is redrawn on a terminal, or a line for each stage in a log.

    It draws only when told to: a thread that animated it would disturb the timings.
    """

    def __init__(self) -> None:
        self.stage = "starting"
        self._redraws = sys.stderr.isatty()
        self._drawn = 0
        self._shown = False
        self._lock = threading.Lock()

    def __call__(self, stage: str, done: float = 0) -> None:
        with self._lock:
            if self._shown and self._redraws:
                self._draw(f"{stage}... {done:.0%}" if done else f"{stage}...")
            elif self._shown and stage != self.stage:
                _write(sys.stderr, f"{stage}...\n")
            if self._shown:
                self.stage = stage

    def __enter__(self) -> Self:
        self._shown = True
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._shown = False
            if self._drawn:
                self._draw("")

    def _draw(self, line: str) -> None:
        _write(sys.stderr, f"\r{' ' * (self._drawn + len('^C'))}\r{line}")
        self._drawn = len(line)


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send to stderr whatever a plugin or a native library prints meanwhile."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # Without this, Python tries again at exit and complains.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader may leave early, as `head` does
            raise
