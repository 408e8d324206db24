"""Letting one load at a time map a file of external weights.

A load finds its own mappings by listing the process's before and after. It would take those of a
load beside it for its own, and copy them while that load unmaps them, which ends the process.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ortkit.runtime.lifecycle import unlocked_after_fork

_locks: dict[Path, threading.RLock] = {}


@contextmanager
def sole_loader_of(files: Iterable[Path]) -> Iterator[None]:
    """Enter it around every load that may map these files, before any provider's lock."""
    with ExitStack() as stack:
        for file in sorted({each.resolve() for each in files}):
            stack.enter_context(_locks.setdefault(file, unlocked_after_fork(threading.RLock())))
        yield
