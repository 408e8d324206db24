"""Refusing what cannot be read, or cannot fit in memory, with an error that says why."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from ortkit._util.machine import memory_limit
from ortkit._util.text import format_bytes, printable
from ortkit.errors import InputError, OrtkitError


class TooLarge(InputError):
    """Inputs, or a run on them, would need more memory than there is."""


def require_memory(needed: int, what: str, fix: str = "") -> None:
    free = psutil.virtual_memory().available
    limit = min(free, memory_limit() or free)
    if needed > limit:
        raise TooLarge(
            f"At least {format_bytes(min(needed, 10**300))} of memory is needed for {what}, and "
            f"the limit is the {format_bytes(limit)} that is available. {fix}".rstrip()
        )


@contextmanager
def file_errors(where: str) -> Iterator[None]:
    """Turns the errors of reading or writing a file into an InputError about `where`."""
    try:
        yield
    except OrtkitError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, UnicodeDecodeError):
            reason = f"it is damaged, or mixes encodings ({error.reason}). Save it as UTF-8"
        elif isinstance(error, json.JSONDecodeError):
            reason = f"not valid JSON ({error})"
        reason = printable(reason).rstrip(".")
        raise InputError(f"{where}: {reason}{'.' * (not reason.endswith('?'))}") from error
