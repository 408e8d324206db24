"""The timer that ends late requests, even while every worker is busy."""

from __future__ import annotations

import heapq
import itertools
import threading
import weakref
from time import perf_counter

from ortkit.errors import DeadlineError
from ortkit.serving.request import Request
from ortkit.serving.request_queue import RequestQueue

_FEWEST_SWEPT = 256


class Deadlines:
    """Ends each request that outlasts its timeout. Its thread starts when first needed."""

    def __init__(self, queue: RequestQueue) -> None:
        self.thread: threading.Thread | None = None
        self._queue = queue
        self._changed = threading.Condition()
        self._heap: list[tuple[float, int, float, weakref.ref[Request]]] = []
        self._tie_breaks = itertools.count()
        self._sweep_at = _FEWEST_SWEPT
        self._closed = False

    def watch(self, request: Request, timeout: float) -> None:
        entry = request.arrived + timeout, next(self._tie_breaks), timeout, weakref.ref(request)
        with self._changed:
            if len(self._heap) >= self._sweep_at:
                self._sweep()
            heapq.heappush(self._heap, entry)
            if self.thread is None:
                self.thread = threading.Thread(target=self._work, name="ortkit-clock", daemon=True)
                self.thread.start()
            elif self._heap[0] is entry:
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _sweep(self) -> None:
        """Forget answered requests, which would pile up under a long timeout."""
        self._heap = [entry for entry in self._heap if (held := entry[-1]()) and not held.done]
        heapq.heapify(self._heap)
        self._sweep_at = max(_FEWEST_SWEPT, 2 * len(self._heap))

    def _work(self) -> None:
        while due := self._next_due():
            timeout, reference = due
            if (request := reference()) and not request.done:
                self._queue.withdraw(request)
                late = f"This request had no answer within its timeout of {timeout:g} s."
                request.end(DeadlineError(late), "timed_out")
            del request

    def _next_due(self) -> tuple[float, weakref.ref[Request]] | None:
        with self._changed:
            while not self._closed:
                left = self._heap[0][0] - perf_counter() if self._heap else threading.TIMEOUT_MAX
                if left <= 0:
                    return heapq.heappop(self._heap)[2:]
                self._changed.wait(min(left, threading.TIMEOUT_MAX))
        return None
