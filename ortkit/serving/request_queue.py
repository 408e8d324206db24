"""The bounded queue between a pool's callers and its workers."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import chain
from queue import Empty, SimpleQueue
from typing import Literal, TypeAlias

from ortkit.errors import ClosedError, OverloadedError
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request
from ortkit.serving.waiting import Latch

WhenFull: TypeAlias = Literal["wait", "error"]


class ReplacedError(Exception):
    """The pool has a newer model than the one that a request was prepared for."""


class RequestQueue:
    """Requests in order of arrival. Those that find it full wait for room, in order too.

    Ctrl-C can end a caller's method after any call, so each change is ordered to leave a state from
    which the workers can go on.
    """

    def __init__(self, size: int, model: PoolModel) -> None:
        self.closed = False
        self.model = model
        """The one for which requests are accepted."""
        self.old_models: list[PoolModel] = []
        self._size = size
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
                raise _closed()
            if request.model is not self.model:
                raise ReplacedError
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
        """Wait for a worker's next requests. There are none once closed and empty.

        Those of its last requests that have more chunks to run go to the back of the queue.
        """
        timed_out = False
        while True:
            with self._lock:
                self._idle_workers -= timed_out
                if self._blocked:
                    self._admit()
                if worker in self._taken:
                    self._requeue(worker)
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
            return list(self._requests())[::-1]

    def replace_model(self, model: PoolModel) -> None:
        with self._lock:
            if self.closed:
                raise _closed()
            self.old_models, self.model = [*self.old_models, self.model], model

    def take_unused_models(self) -> list[PoolModel]:
        """Remove from `old_models`, and return, those whose requests have all ended."""
        with self._lock:
            unused = [
                model
                for model in self.old_models
                if not any(each.model is model and not each.done for each in self._requests())
            ]
            self.old_models = [model for model in self.old_models if model not in unused]
            return unused

    def close(self) -> None:
        """Refuse new requests. Workers still get those that were already made."""
        self.closed = True
        self._wake_ups.put(None)  # each worker passes it on as it leaves

    def _requests(self) -> Iterator[Request]:
        return chain(*self._taken.values(), self._entries, self._blocked)

    def _requeue(self, worker: int) -> None:
        for request in self._taken.pop(worker):
            if not request.done:
                self._entries[request] = None

    def _patience(self) -> float:
        # Waiting pays only in a burst, and only if it leaves no other worker idle.
        in_burst = 1 < len(self._entries) < self._size
        if self.closed or self._idle_workers > 0 or not in_burst:
            return 0
        grouping = next(iter(self._entries)).model.grouping
        return min(grouping.patience(self._entries), threading.TIMEOUT_MAX) if grouping else 0

    def _start_next(self) -> list[Request]:
        entries = self._entries
        oldest = next(iter(entries))
        grouping = oldest.model.grouping
        chosen = grouping.choose(entries) if grouping else (oldest,)
        for request in chosen:
            del entries[request]
        if self._blocked:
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


def _closed() -> ClosedError:
    return ClosedError("This Pool is closed. Make a new one.")
