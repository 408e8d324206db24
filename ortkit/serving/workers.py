"""The threads of a pool, and the promise that no request is left hanging."""

from __future__ import annotations

import _thread
import atexit
import heapq
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter

from ortkit.errors import ClosedError, DeadlineError, InputError, OverloadedError, RunError
from ortkit.serving.future import PoolFuture
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request, detached
from ortkit.serving.request_queue import ReplacedError, RequestQueue, WhenFull
from ortkit.serving.snapshot import snapshot
from ortkit.serving.stats import Meter, PoolStats
from ortkit.serving.waiting import (
    Latch,
    WorkerThread,
    is_reentrant,
    takes_pool_locks,
    wait_unless_deadlocked,
)
from ortkit.session.feeds import Feeds

_FEWEST_SWEPT = 256
_running: weakref.WeakSet[Workers] = weakref.WeakSet()

takes_pool_locks(__name__)


class Deadlines:
    """Ends each request that outlasts its timeout, once `thread` has been started."""

    def __init__(self, queue: RequestQueue) -> None:
        self.thread = WorkerThread(target=self._work, name="ortkit-timer", daemon=True)
        self.stopped = Latch()
        self._queue = queue
        self._lock = threading.Lock()
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._heap: list[tuple[float, int, weakref.ref[Request]]] = []
        self._tie_breaks = itertools.count()
        self._sweep_at = _FEWEST_SWEPT
        self._closed = False

    def watch(self, request: Request, timeout: float) -> None:
        entry = request.arrived + timeout, next(self._tie_breaks), weakref.ref(request)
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
        while not self._closed:
            with self._lock:
                left = self._heap[0][0] - perf_counter() if self._heap else threading.TIMEOUT_MAX
                due = heapq.heappop(self._heap)[-1] if left <= 0 else None
            if due:
                self._expire(due())
            else:
                with suppress(Empty):
                    self._wake_ups.get(timeout=min(left, threading.TIMEOUT_MAX))
        self.stopped.set()

    def _expire(self, request: Request | None) -> None:
        if request and not request.done:
            self._queue.withdraw(request)
            late = f"This request had no answer within its timeout of {request.timeout:g} s."
            request.end(DeadlineError(late), "timed_out")


class Workers:
    """One thread per session entry, all taking from one queue."""

    def __init__(self, model: PoolModel) -> None:
        self._pid = os.getpid()
        self._closes_sessions = False
        self.meter = Meter()
        self._queue = RequestQueue(model.options.queue_size, model)
        self._deadlines = Deadlines(self._queue)
        self._all_done = Latch()
        self._cancelling: set[threading.Thread] = set()  # these run callbacks too
        # Daemons, so that an idle pool does not keep the process alive; exit drains them.
        self.threads = [
            WorkerThread(target=self._work, args=[worker], name="ortkit-pool", daemon=True)
            for worker in range(len(model.sessions))
        ]
        try:
            for thread in (*self.threads, self._deadlines.thread):
                thread.start()
        except BaseException:
            self._queue.close()
            self._deadlines.close()
            raise
        _running.add(self)

    @property
    def stopping(self) -> bool:
        return self._queue.closed

    @property
    def model(self) -> PoolModel:
        """The one that answers new requests."""
        return self._queue.model

    def replace_model(self, model: PoolModel) -> None:
        """Give new requests to `model`. The old one is closed when it has answered its own."""
        self._queue.replace_model(model)
        self._close_old_models()

    def submit(self, request: Request, when_full: WhenFull) -> Latch | None:
        """Queue a request without blocking. If there is no room yet, the latch says when."""
        self.check_not_forked()
        model = request.model = self._queue.model
        if not self._queue.closed:
            try:
                model.prepare(request)
            except Exception as error:  # it fails where it would have without batching
                request.claim()
                request.answer(detached(error))
                return None
        try:
            admitted = self._queue.put(request, when_full)
            if request.timeout is not None:
                self._deadlines.watch(request, request.timeout)
        except ReplacedError:
            return self.submit(request, when_full)
        except OverloadedError:
            request.end(None, "rejected")
            raise
        except ClosedError:
            raise
        except BaseException:  # Ctrl-C, after which nobody waits for it
            self.cancel(request)
            raise
        return admitted

    def new_request(
        self, feeds: Feeds, outputs: Iterable[str] | None, timeout: float | None, *, copy: bool
    ) -> Request:
        if outputs is not None and isinstance(outputs, Iterable) and not isinstance(outputs, str):
            outputs = tuple(outputs)
        feeds = snapshot(feeds, self._queue.model.reader) if copy else feeds
        return Request(feeds, outputs, timeout, self.meter)

    def new_future(self, request: Request) -> PoolFuture:
        reference = weakref.ref(request)  # a future that is kept must not keep the feeds

        def withdraw() -> None:
            if self._pid == os.getpid() and (held := reference()):
                self._queue.withdraw(held)

        request.future = PoolFuture(
            withdraw, self.threads, has_deadline=request.timeout is not None
        )
        return request.future

    def cancel(self, request: Request) -> None:
        """Drop a request if it is waiting, or end its run at the next node."""
        if request.future is not None:
            request.future.cancel()
        self._queue.withdraw(request)
        request.end(ClosedError("The Pool was closed before this request finished."), "cancelled")
        request.deliver()  # in case an earlier call was interrupted

    def stats(self) -> PoolStats:
        self.check_not_forked()
        return self.meter.read(len(self._queue), self.model.solo_reason)

    def stop(self, *, cancel: bool = False) -> None:
        """Take no more requests. Those already taken are served, unless `cancel`."""
        if self._pid != os.getpid():
            self._queue.closed = True
            return
        self._queue.close()
        if cancel and (current := threading.current_thread()) not in self._cancelling:
            try:
                self._cancelling.add(current)
                # Waiting requests go first, or a worker that is set free would start one.
                for request in self._queue.unfinished():
                    self.cancel(request)
            finally:
                self._cancelling.discard(current)

    def close(self, *, cancel: bool) -> None:
        """Stop, and close the sessions. If the caller cannot wait, the last worker does that."""
        self._closes_sessions = True
        if is_reentrant() and not self.is_own_thread():
            self.stop()  # takes no lock
            if cancel:  # not a Thread, whose start needs a lock that may be held too
                _thread.start_new_thread(lambda: self.stop(cancel=True), ())
            return
        self.stop(cancel=cancel)
        if not self.is_own_thread() and self.join():
            self._release_sessions()

    def check_not_forked(self) -> None:
        if self._pid != os.getpid():
            raise ClosedError(
                "This Pool was made before the process forked, and its threads did not come along. "
                "Make it again in the child."
            )

    def check_may_wait(self) -> None:
        if self.is_own_thread():
            raise InputError(
                "A future's callback runs on its Pool's thread, and would wait for itself. "
                "Use submit there, with another callback."
            )

    def is_own_thread(self) -> bool:
        """Whether the caller is a future's callback, which must not wait for the pool."""
        current = threading.current_thread()
        return current in self.threads or current in (self._deadlines.thread, *self._cancelling)

    def join(self) -> bool:
        """Wait for the threads to end. False if they are waiting for the caller."""
        if self._pid != os.getpid():
            return True
        try:
            # Ctrl-C in Thread.join can mark a live thread as ended, so the long wait is not there.
            timer = self._deadlines
            if not (
                wait_unless_deadlocked(self._all_done, self.threads)
                and wait_unless_deadlocked(timer.stopped, [timer.thread])
            ):
                return False
            for thread in (*self.threads, self._deadlines.thread):
                thread.join()
        except BaseException:
            self.stop(cancel=True)
            raise
        return True

    def _release_sessions(self) -> None:
        if self._closes_sessions:
            for model in (self.model, *self._queue.old_models):
                model.close()

    def _close_old_models(self) -> None:
        for model in self._queue.take_unused_models():
            model.close()

    def _work(self, worker: int) -> None:
        while requests := self._queue.take(worker):
            self._serve(requests, worker)
            del requests  # or their feeds and results would live until the next ones
            if self._queue.old_models:
                self._close_old_models()
        with self.meter.lock:
            self.threads[worker].finished = True
            is_last = all(thread.finished for thread in self.threads)
        if is_last:
            self._all_done.set()
            self._deadlines.close()
            self._release_sessions()

    def _serve(self, requests: Sequence[Request], worker: int) -> None:
        try:
            model = requests[0].model
            model.serve(requests, model.sessions[worker])
        except BaseException as error:  # such as a MemoryError; the worker must live on
            for request in requests:
                request.answer(RunError(f"The Pool could not serve this request: {error!r}."))
        for request in requests:
            if request.done and request.future is not None and not request.future.done():
                request.deliver()  # the thread that ended it was interrupted


@atexit.register
def _drain() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    try:
        _finish_all(cancel=interrupted)
    except KeyboardInterrupt:
        _finish_all(cancel=True)  # a worker left inside the runtime would hang the exit


def _finish_all(*, cancel: bool) -> None:
    for workers in list(_running):
        workers.stop(cancel=cancel)
        workers.join()
