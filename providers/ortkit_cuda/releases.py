"""Memory that Python has dropped, held until the kernels that may still use it have finished.

A finaliser only adds to a list. It can run in the middle of anyone's graph capture, which a wait or
a free would spoil. Later calls mark the device's queued work with an event, and release what was
dropped once that event has passed.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ortkit_cuda.driver import PrimaryContext

_MOST_HELD_BYTES = 256 * 2**20


class _Batch(NamedTuple):
    event: int
    nbytes: int
    releases: list[Callable[[], object]]


class Releases:
    def __init__(self, context: PrimaryContext) -> None:
        self._context = context
        self._dropped: deque[tuple[Callable[[], object], int]] = deque()
        self._batches: deque[_Batch] = deque()
        self._held_bytes = 0
        self._lock = threading.RLock()

    def defer(self, release: Callable[[], object], nbytes: int = 0) -> None:
        """Safe in a finaliser."""
        self._dropped.append((release, nbytes))

    def collect(self, *, wait: bool = False) -> None:
        """Release what is no longer in use. It waits only if told to, or if too much is held."""
        if not (self._dropped or self._batches):
            return
        with self._context, self._lock:
            self._mark()
            while self._batches:
                must_wait = wait or self._held_bytes > _MOST_HELD_BYTES
                if not self._context.has_passed(self._batches[0].event, wait=must_wait):
                    return
                self._release(self._batches.popleft())
                self._mark()  # releasing an export can drop the block under it

    def _mark(self) -> None:
        # Counted first, as the event covers only what was dropped before it.
        if count := len(self._dropped):
            event = self._context.record_event()
            releases, sizes = zip(*(self._dropped.popleft() for _ in range(count)), strict=True)
            self._batches.append(_Batch(event, sum(sizes), list(releases)))
            self._held_bytes += sum(sizes)

    def _release(self, batch: _Batch) -> None:
        self._held_bytes -= batch.nbytes
        self._context.destroy_event(batch.event)
        while batch.releases:
            batch.releases.pop()()
