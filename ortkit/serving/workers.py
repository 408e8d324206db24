"""The threads of a pool, and the promise that no request is left hanging."""

from __future__ import annotations

import atexit
import os
import queue
import sys
import threading
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from ortkit.errors import ClosedError
from ortkit.runtime import RunControl
from ortkit.session import Session
from ortkit.session.feeds import Feeds

_running: weakref.WeakSet[Workers] = weakref.WeakSet()


class Request:
    def __init__(self, feeds: Feeds, outputs: Iterable[str] | None) -> None:
        self.future: Future[dict[str, Any]] = Future()
        self._feeds = feeds
        self._outputs = outputs
        self._control: RunControl = None

    def serve(self, session: Session) -> None:
        self._control = session._model.native.new_control()
        if not self.future.set_running_or_notify_cancel():
            return
        try:
            result = session._runner.run(self._feeds, self._outputs, self._control)
        except BaseException as error:
            stopped = ClosedError("This request was stopped before it finished.")
            self.future.set_exception(stopped if self._control.terminate else error)
        else:
            self.future.set_result(result)

    def stop(self) -> None:
        """Drop the request if it is waiting, or end its run at the next node."""
        if not self.future.cancel():  # so it has started, and has its control
            self._control.terminate = True


class Workers:
    """One thread per session entry, all taking from one queue."""

    def __init__(self, sessions: Sequence[Session]) -> None:
        self.stopping = False
        self._pid = os.getpid()
        self._queue: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._unfinished: set[Request] = set()
        self._lock = threading.RLock()  # a finaliser may call `stop` from anywhere
        # Daemons, so that an idle pool does not keep the process alive; exit drains them.
        self._threads = [
            threading.Thread(target=self._work, args=(session,), name="ortkit-pool", daemon=True)
            for session in sessions
        ]
        for thread in self._threads:
            thread.start()
        _running.add(self)

    def submit(self, request: Request) -> None:
        if self._pid != os.getpid():
            raise ClosedError(
                "This Pool was made before the process forked, and its threads did not come "
                "along. Make it again in the child."
            )
        with self._lock:
            if self.stopping:
                raise ClosedError("This Pool is closed. Make a new one.")
            self._unfinished.add(request)
            self._queue.put(request)

    def stop(self, *, cancel: bool = False) -> None:
        """Take no more requests. Those already taken are served, unless `cancel`."""
        if self._pid != os.getpid():
            self.stopping = True
            return
        with self._lock:
            if not self.stopping:
                self.stopping = True
                for _ in self._threads:
                    self._queue.put(None)
        if cancel:
            # Waiting requests go first, or a worker that is set free would start one.
            requests = self._unfinished.copy()
            for request in sorted(requests, key=lambda request: request.future.running()):
                request.stop()

    def join(self) -> bool:
        """Wait for the threads. A worker, as in a future's callback, cannot: it gets False."""
        if threading.current_thread() in self._threads:
            return False
        try:
            for thread in self._threads:
                thread.join()
        except BaseException:
            self.stop(cancel=True)
            raise
        return True

    def _work(self, session: Session) -> None:
        while (request := self._queue.get()) is not None:
            request.serve(session)
            self._unfinished.discard(request)
            del request  # or its feeds and results would live until the next one


@atexit.register
def _drain() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for workers in list(_running):
        workers.stop(cancel=interrupted)
        workers.join()
