"""The bounded queue between a pool's callers and its workers."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Collection, Sequence
from queue import Empty, SimpleQueue
from typing import Literal, Protocol, TypeAlias

from ortkit.errors import ClosedError, OverloadedError
from ortkit.serving.request import Request
from ortkit.serving.waiting import Latch

WhenFull: TypeAlias = Literal["wait", "error"]


class Policy(Protocol):
    """Which of the waiting requests, given oldest first, share a run."""

    def patience(self, waiting: Collection[Request]) -> float:
        """How many more seconds to wait for others to arrive."""

    def choose(self, waiting: Collection[Request]) -> Sequence[Request]:
        """The oldest, and those that are to run with it."""


class RequestQueue:
    """Requests in order of arrival. Those that find it full wait for room, in order too.

    Ctrl-C can end a caller's method after any call, so each change is ordered to leave a state from
    which the workers can go on.
    """

    def __init__(self, size: int, policy: Policy | None) -> None:
        self.closed = False
        self._size = size
        self._policy = policy
        self._lock = threading.Lock()
        self._entries: OrderedDict[Request, None] = OrderedDict()
        self._blocked: OrderedDict[Request, Latch] = OrderedDict()
        self._taken: dict[int, Sequence[Request]] = {}  # by the worker that serves them
        # Not a Condition: a finaliser may call `close` at any point, even under the lock.
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._idle_workers = 0  # workers for which no wake-up is under way

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, request: Request, when_full: WhenFull) -> Latch | None:
        """Add a request. If it must wait for room, the latch says when that wait is over."""
        with self._lock:
            if self.closed:
                raise ClosedError("This Pool is closed. Make a new one.")
            if len(self._entries) < self._size:
                self._wake_one()
                self._entries[request] = None
                return None
            if when_full == "wait":
                admitted = self._blocked[request] = Latch()
                return admitted
        raise OverloadedError(
            f"The Pool's queue is full, with {self._size} waiting. Try again later, raise "
            "queue_size or pool_size, or set overload='wait'."
        )

    def take(self, worker: int) -> Sequence[Request]:
        """Wait for a worker's next requests. There are none once closed and empty."""
        timed_out = False
        while True:
            with self._lock:
                self._taken[worker] = ()
                self._idle_workers -= timed_out
                self._admit()
                patience = None
                while self._entries and (patience := self._patience()) <= 0:
                    if started := self._start_next():
                        self._taken[worker] = started
                        return started
                    patience = None
                if self.closed and not self._entries:
                    self._wake_ups.put(None)
                    return ()
                self._idle_workers += 1
            try:
                self._wake_ups.get(timeout=patience)
                timed_out = False
            except Empty:
                timed_out = True

    def withdraw(self, request: Request) -> None:
        """Take a request off the queue, if it is still there, so that it can be ended."""
        with self._lock:
            request.claim()
            if admitted := self._blocked.get(request):
                admitted.set()
                del self._blocked[request]
            self._entries.pop(request, None)
            self._admit()

    def unfinished(self) -> list[Request]:
        """Every request, the last to run first."""
        with self._lock:
            running = [request for taken in self._taken.values() for request in taken]
            return [*running, *self._entries, *self._blocked][::-1]

    def close(self) -> None:
        """Refuse new requests. Workers still get those that were already made."""
        self.closed = True
        self._wake_ups.put(None)  # each worker passes it on as it leaves

    def _patience(self) -> float:
        # Waiting pays only in a burst, and only if it leaves no other worker idle.
        in_burst = 1 < len(self._entries) < self._size
        if self._policy is None or self.closed or self._idle_workers > 0 or not in_burst:
            return 0
        return min(self._policy.patience(self._entries), threading.TIMEOUT_MAX)

    def _start_next(self) -> list[Request]:
        entries = self._entries
        chosen = self._policy.choose(entries) if self._policy else (next(iter(entries)),)
        for request in chosen:
            del entries[request]
        self._admit()
        if entries:
            self._wake_one()
        return [request for request in chosen if request.start()]

    def _admit(self) -> None:
        while self._blocked and len(self._entries) < self._size:
            request, admitted = next(iter(self._blocked.items()))
            admitted.set()
            self._entries[request] = None
            del self._blocked[request]

    def _wake_one(self) -> None:
        if self._idle_workers > 0:
            self._idle_workers -= 1
            self._wake_ups.put(None)
