"""Keeping ortkit's other threads off every GPU while one thread captures a graph.

The runtime captures in CUDA's global mode, in which another thread's allocation or wait for the
device fails, and spoils the graph.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_WAIT_SECONDS = 30
_POLL_SECONDS = 2e-4


class Gate:
    """Any number of threads may be inside, or else one that captures."""

    def __init__(self) -> None:
        self._capture_lock = threading.RLock()
        self._depths: dict[int, int] = {}

    def enter(self) -> None:
        thread = threading.get_ident()
        if depth := self._depths.get(thread):
            self._depths[thread] = depth + 1
        else:
            with self._capture_lock:
                self._depths[thread] = 1

    def leave(self) -> None:
        thread = threading.get_ident()
        if (depth := self._depths.get(thread, 0)) > 1:
            self._depths[thread] = depth - 1
        else:
            self._depths.pop(thread, None)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Wait for the other threads to leave, and keep them out."""
        thread, deadline = threading.get_ident(), time.monotonic() + _LONGEST_WAIT_SECONDS
        with self._capture_lock:
            while others := self._depths.copy().keys() - {thread}:
                if time.monotonic() > deadline:  # Ctrl-C can keep a thread from calling `leave`
                    self._depths.pop(others.pop(), None)
                time.sleep(_POLL_SECONDS)
            yield


GATE = Gate()
