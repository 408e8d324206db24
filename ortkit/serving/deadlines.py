"""The timer that ends late requests, even while every worker is busy."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from ortkit.errors import DeadlineError
from ortkit.serving.request import Request
from ortkit.serving.request_queue import RequestQueue
from ortkit.serving.waiting import Latch, WorkerThread

_FEWEST_SWEPT = 256


class Deadlines:
    """Ends each request that outlasts its timeout, once `thread` has been started."""

    def __init__(self, queue: RequestQueue) -> None:
        self.thread = WorkerThread(target=self._work, name="ortkit-timer", daemon=True)
        self.stopped = Latch()
        self._queue = queue
        self._lock = threading.Lock()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._heap: list[tuple[float, int, float, weakref.ref[Request]]] = []
        self._tie_breaks = itertools.count()
        self._sweep_at = _FEWEST_SWEPT
        self._closed = False

    def watch(self, request: Request, timeout: float) -> None:
        entry = request.arrived + timeout, next(self._tie_breaks), timeout, weakref.ref(request)
        with self._lock:
            if len(self._heap) >= self._sweep_at:
                self._sweep()
            if not self._heap or entry < self._heap[0]:
                self._wake_ups.put(None)  # first, or Ctrl-C could leave the timer asleep too long
            heapq.heappush(self._heap, entry)

    def close(self) -> None:
        self._closed = True
        self._wake_ups.put(None)

    def _sweep(self) -> None:
        """Forget answered requests, which would pile up under a long timeout."""
        waiting = (entry for entry in self._heap if (held := entry[-1]()) and not held.done)
        self._heap = sorted(waiting)
        self._sweep_at = max(_FEWEST_SWEPT, 2 * len(self._heap))

    def _work(self) -> None:
        while due := self._next_due():
            timeout, reference = due
            if (request := reference()) and not request.done:
                self._queue.withdraw(request)
                late = f"This request had no answer within its timeout of {timeout:g} s."
                request.end(DeadlineError(late), "timed_out")
            del request
        self.stopped.set()

    def _next_due(self) -> tuple[float, weakref.ref[Request]] | None:
        while not self._closed:
            with self._lock:
                left = self._heap[0][0] - perf_counter() if self._heap else threading.TIMEOUT_MAX
                if left <= 0:
                    return heapq.heappop(self._heap)[2:]
            with suppress(Empty):
                self._wake_ups.get(timeout=min(left, threading.TIMEOUT_MAX))
        return None
