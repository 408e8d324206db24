"""Saying how a child process ended."""

import signal
from pathlib import Path

_LAST_WORDS = 200
_WINDOWS_EXCEPTIONS = 0xC0000000


def describe_death(status: int, stage: str, log: Path) -> str:
    """A sentence or two on a process that ended too soon, and whose output went to `log`."""
    return f"It {_ending(status)} while {stage}.{_last_words(log)}"


def _ending(status: int) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status) or f'signal {-status}'})"
    if status >= _WINDOWS_EXCEPTIONS:
        return f"crashed (exception {status:#x})"
    return f"ended its process with status {status}"


def _last_words(log: Path) -> str:
    with log.open("rb") as output:
        output.seek(max(0, log.stat().st_size - _LAST_WORDS))
        lines = output.read().decode(errors="replace").strip().splitlines()
    return f" Its last output: {lines[-1].strip()}" if lines else ""
