"""Waiting for a pool, in a way that neither Ctrl-C nor another pool's callbacks can make endless.

threading's Event and Condition take their locks in Python code, where an interrupt can leave one
held. A pool's callers therefore use only locks that are entered and left in C, and a Latch.
"""

from __future__ import annotations

import inspect
import math
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import dropwhile
from time import perf_counter
from typing import NamedTuple

from ortkit import session
from ortkit.errors import InputError

# Only the main thread runs signal handlers, and its wait for a lock can miss a signal: always on
# Windows, and elsewhere if the signal comes just before the wait or goes to another thread.
_SIGNAL_CHECK_SECONDS = 0.1
_ENDLESS = -1  # which saves the kernel a timer for each request
_DEADLOCK_CHECK_SECONDS = 0.05
# Every way to a lock that a worker needs leads through one of these modules or packages. Their
# names are never spelled out, so that moving one cannot disable the check.
_lock_takers = [session.__name__, Future.__module__]


class Latch:
    """An event that is set once. Each waiter has a lock of its own, so none can block another."""

    __slots__ = ("_waiters", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._waiters: list[threading.Lock] = []

    def set(self) -> None:
        """If this is interrupted, calling it again wakes the rest."""
        self.is_set = True
        for waiter in tuple(self._waiters):
            try:  # noqa: SIM105 - `suppress` would slow every request
                waiter.release()
            except RuntimeError:  # it has been released before
                pass

    def wait(self, timeout: float | None = None) -> bool:
        is_main = threading.current_thread() is threading.main_thread()
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        try:
            if timeout is None:
                while not self.is_set:
                    waiter.acquire(True, _SIGNAL_CHECK_SECONDS if is_main else _ENDLESS)
            else:
                deadline = perf_counter() + timeout
                longest = _SIGNAL_CHECK_SECONDS if is_main else threading.TIMEOUT_MAX
                while not self.is_set and (left := deadline - perf_counter()) > 0:
                    waiter.acquire(True, min(left, longest))
        finally:
            self._waiters.remove(waiter)
        return self.is_set


class _Wait(NamedTuple):
    latch: Latch
    workers: Sequence[WorkerThread]
    """Those of the pool that is to set the latch."""
    ends_anyway: bool


class WorkerThread(threading.Thread):
    """A pool's worker or timer. It runs futures' callbacks, which may wait for another pool."""

    waiting: _Wait | None = None
    finished = False


def wait_for_answer(
    latch: Latch,
    workers: Sequence[WorkerThread],
    timeout: float | None = None,
    *,
    has_deadline: bool,
) -> None:
    """Wait until `workers`, or the request's deadline, set the latch; or for `timeout` seconds."""
    if not isinstance(threading.current_thread(), WorkerThread):  # it can be in no cycle
        latch.wait(timeout)
        return
    if timeout is None and has_deadline:
        timeout = math.inf
    if not _wait(_Wait(latch, workers, timeout is not None), timeout) and timeout is None:
        raise InputError(
            "A future's callback waits for a Pool whose own workers are waiting for it. "
            "Use submit there, with another callback."
        )


def wait_unless_deadlocked(latch: Latch, workers: Sequence[WorkerThread]) -> bool:
    """Wait until `workers` set the latch. False as soon as it is clear that they never can."""
    return _wait(_Wait(latch, workers, ends_anyway=True), None)


def _wait(wait: _Wait, timeout: float | None) -> bool:
    thread = threading.current_thread()
    if not isinstance(thread, WorkerThread):
        return wait.latch.wait(timeout)
    # It is noted before the check, so that of two threads that close a cycle, one sees it.
    thread.waiting = wait
    try:
        if timeout is not None:
            return wait.latch.wait(timeout)
        while not _is_deadlocked(wait):
            if wait.latch.wait(_DEADLOCK_CHECK_SECONDS):
                return True
        return wait.latch.is_set
    finally:
        thread.waiting = None


def _is_deadlocked(start: _Wait) -> bool:
    """Whether every worker that this wait depends on is waiting too.

    A wait that must have its answer leaves a cycle to be broken by one that need not.
    """
    pending = list(start.workers)
    seen: dict[WorkerThread, _Wait] = {}
    while pending:
        worker = pending.pop()
        if worker in seen or worker.finished:
            continue
        wait = worker.waiting
        if wait is None or (wait.ends_anyway and not start.ends_anyway):
            return False
        seen[worker] = wait
        pending += wait.workers
    # Checked last, since a worker may have set a latch just before it began its own wait.
    return bool(seen) and not any(wait.latch.is_set for wait in seen.values())


def takes_pool_locks(module: str) -> None:
    """Count a call from inside this module as re-entrant. Pass `__name__`."""
    _lock_takers.append(module)


def is_reentrant() -> bool:
    """Whether the main thread got here from code that it ran in the middle of a pool's work.

    The stack is read, since a flag would cost every request and miss the locks of futures.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    callers = dropwhile(lambda module: module.startswith(f"{__package__}."), modules)
    return any(module.startswith(tuple(_lock_takers)) for module in callers)
