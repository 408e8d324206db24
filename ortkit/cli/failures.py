"""Exit statuses, and a short message for anything that can go wrong."""

import os
import traceback

from ortkit.errors import OrtkitError

DONE = 0
"""Done."""
CHECK_FAILED = 1
"""It ran, and a check failed. Each command's guide says which checks it makes."""
COULD_NOT_RUN = 2
"""Could not run, or stopped by `--timeout`. With no report, `--json` prints `{"error": "..."}`."""
INTERRUPTED = 130
"""Stopped by Ctrl-C, SIGTERM or a hang-up."""

_TRACEBACK_SWITCH = "ORTKIT_TRACEBACK"


class Stopped(OrtkitError):
    """The work was given up before it ended."""


class Interrupted(Stopped):
    """The user pressed Ctrl-C."""


def exit_status(error: BaseException) -> int:
    return INTERRUPTED if isinstance(error, Interrupted) else COULD_NOT_RUN


def describe(error: BaseException) -> str:
    if os.environ.get(_TRACEBACK_SWITCH):
        return "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, OrtkitError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use smaller inputs, smaller batches or fewer workers."
    # A usage error. Its class is click's or typer's own, depending on typer's version.
    if format_message := getattr(error, "format_message", None):
        command = getattr(getattr(error, "ctx", None), "command_path", "ortkit")
        return f"{format_message()}\nSee '{command} --help'."
    return f"Unexpected {type(error).__name__}: {error}\nSet {_TRACEBACK_SWITCH}=1 to see where."
