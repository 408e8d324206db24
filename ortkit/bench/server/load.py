"""Sending requests to a pool, and noting what became of each one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import perf_counter, sleep
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortkit import OverloadedError, Pool

Times: TypeAlias = NDArray[np.float64]

_PROGRESS_STEPS = 20


def poisson_arrivals(rate: float, count: int, random: np.random.Generator) -> Times:
    """When each request is due, in milliseconds.

    A Poisson process's arrivals are uniform once their number is known. Drawing them so makes the
    mean rate exactly `rate`, however short the run.
    """
    return np.sort(random.uniform(0, 1000 * count / rate, count))


class Load:
    """One run of `requests`, in order. Times are in milliseconds from its start.

    Each array has an entry for each request. One that the pool refused is NaN from `answered` on.
    """

    def __init__(self, pool: Pool, requests: Sequence[Mapping[str, Any]]) -> None:
        self._pool, self._requests = pool, requests
        times = np.full((5, len(requests)), np.nan)
        self.due, self.sent, self.answered, self.queue, self.compute = times
        self._settled = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._start = 0.0

    @property
    def served(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.answered))

    def send(self, due: Times | None, callers: int, progress: Callable[[float], None]) -> None:
        """With `due`, no request waits for another's answer, so a slow pool cannot lower the rate.

        Without it, each caller sends its next request as soon as its last one is answered.
        """
        count = len(self._requests)
        step = max(1, count // _PROGRESS_STEPS)
        barrier = threading.Barrier(callers, action=self._start_clock)

        def caller(first: int) -> None:
            barrier.wait()
            for index in range(first, count, callers):
                if self._error:
                    self._settled.release()
                    continue
                self._send_one(index, due)
                if index % step == 0:
                    progress(index / count)

        with ThreadPoolExecutor(callers, thread_name_prefix="ortkit-caller") as threads:
            try:
                list(threads.map(caller, range(callers)))
            finally:
                barrier.abort()  # frees the others if a thread could not be started
        for _ in range(count):
            self._settled.acquire()
        if self._error:
            raise self._error

    def _send_one(self, index: int, due: Times | None) -> None:
        self.due[index] = self._now() if due is None else due[index]
        while (early_ms := self.due[index] - self._now()) > 0:
            sleep(early_ms / 1000)
        if (future := self._submit(index)) and due is None:
            future.exception()

    def _submit(self, index: int) -> Future[Any] | None:
        self.sent[index] = self._now()
        try:
            future = self._pool.submit(self._requests[index])
        except OverloadedError:
            self._settled.release()
            return None
        future.add_done_callback(partial(self._note, index))
        return future

    def _note(self, index: int, future: Any) -> None:
        try:
            future.result()
            self.answered[index] = self._now()
            self.queue[index], self.compute[index] = future.queue_ms, future.compute_ms
        except BaseException as error:
            self._error = error
        finally:
            self._settled.release()

    def _start_clock(self) -> None:
        self._start = perf_counter()

    def _now(self) -> float:
        return (perf_counter() - self._start) * 1000
