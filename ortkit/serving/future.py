"""The future that `Pool.submit` returns."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from ortkit.serving.waiting import Latch, WorkerThread, takes_pool_locks, wait_for_answer

takes_pool_locks(__name__)


class _StateLock(_thread.RLock):  # type: ignore[misc]
    """In place of a Future's Condition, which Ctrl-C can leave held. A Latch does the waiting."""

    def __init__(self) -> None:
        self.done = Latch()

    def notify_all(self) -> None:
        self.done.set()

    def wait(self, timeout: float) -> None:
        """Future calls this only after the wait for `done` has timed out."""


class PoolFuture(Future[dict[str, Any]]):
    """A Future that, once it has a result or an error, also says where its time went."""

    queue_ms: float = 0.0
    """From the call until a worker took the request."""
    compute_ms: float = 0.0
    """From then until the answer."""

    def __init__(
        self, withdraw: Callable[[], object], workers: Sequence[WorkerThread], *, has_deadline: bool
    ) -> None:
        super().__init__()
        self._condition = lock = _StateLock()  # type: ignore[assignment]
        self._done = lock.done
        self._withdraw = withdraw
        self._workers = workers
        self._has_deadline = has_deadline

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the outputs, or raise the request's error. TimeoutError after `timeout`."""
        self._wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # or the error's traceback and this future would hold each other

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait for the request to end, and return its error if it has one."""
        self._wait(timeout)
        return super().exception(0)

    def cancel(self) -> bool:
        """Give up the request's place in the queue, unless a worker has already taken it."""
        try:
            return super().cancel()
        finally:
            if self.cancelled():
                self._withdraw()

    def _wait(self, timeout: float | None) -> None:
        if not self.done():
            wait_for_answer(self._done, self._workers, timeout, has_deadline=self._has_deadline)


def claim(future: PoolFuture) -> bool:
    """End the time in which it can be cancelled. False if it was. This may be repeated."""
    with future._condition:
        if future._state in ("PENDING", "CANCELLED"):
            future.set_running_or_notify_cancel()
    if cancelled := future.cancelled():
        future._done.set()
    return not cancelled


def settle(future: PoolFuture, answer: dict[str, Any] | BaseException) -> None:
    """Give it its result or error, unless it has one. This may be repeated."""
    with suppress(InvalidStateError):
        if isinstance(answer, BaseException):
            future.set_exception(answer)
        else:
            future.set_result(answer)
    future._done.set()
