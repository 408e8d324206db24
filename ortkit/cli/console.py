"""Printing. Results go to stdout; progress and problems go to stderr."""

import io
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Self, TextIO

from ortkit._util.text import printable
from ortkit.report.blocks import Page


def prepare_streams() -> None:
    """Spell out what a console's encoding lacks, where Python would raise."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def print_text(text: str) -> None:
    _write(sys.stdout, text + "\n")


def print_page(page: Page) -> None:
    from ortkit.report.text import render

    print_text(render(page))


def print_json(document: object) -> None:
    print_text(json.dumps(document, indent=2, allow_nan=False))


def print_problem(message: str) -> None:
    # Later lines are indented, so that a name with a newline cannot pose as other output.
    lines = "\n  ".join(printable(line) for line in message.split("\n"))
    _write(sys.stderr, f"ortkit: {lines}\n")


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
            if not self._shown:
                return
            before, self.stage = self.stage, stage  # first, as Ctrl-C may come once it is seen
            if self._redraws:
                self._draw(f"{stage}... {done:.0%}" if done else f"{stage}...")
            elif stage != before:
                _write(sys.stderr, f"{stage}...\n")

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
