"""Pool: a fixed number of workers that serve requests from any thread or event loop."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from numbers import Real
from time import perf_counter
from typing import Any, TypeAlias

from ortkit._util.closing import Closeable
from ortkit.errors import ClosedError, InputError
from ortkit.model.source import ModelLike, ModelSource, locate, unchanged
from ortkit.options import Options
from ortkit.serving import compatibility
from ortkit.serving.future import PoolFuture
from ortkit.serving.pool_model import PoolModel
from ortkit.serving.request import Request
from ortkit.serving.stats import Histogram, PoolStats
from ortkit.serving.waiting import takes_pool_locks, wait_unless_deadlocked
from ortkit.serving.workers import Workers
from ortkit.session import Session
from ortkit.session.feeds import Feeds

SessionOpener: TypeAlias = Callable[[ModelSource, ExitStack], Sequence[Session]]
"""Loads a session for each worker, and enters each in the stack."""

_log = logging.getLogger(__name__)
# With no handler at all, Python would print warnings until the program sets up its logging.
_log.addHandler(logging.NullHandler())

takes_pool_locks(__name__)


class Pool(Closeable):
    """A queue of requests, and workers that run one model on them. Make one with `Engine.pool`.

    Example:
        >>> with engine.pool("model.onnx", pool_size=2) as pool:
        ...     future = pool.submit({"x": np.ones((1, 4), np.float32)})
        ...     future.result()["y"].shape
        (1, 4)
    """

    def __init__(self, source: ModelSource, open_sessions: SessionOpener) -> None:
        self._open_sessions = open_sessions
        self._changing = threading.RLock()  # one warm-up or reload at a time
        with ExitStack() as undo:
            self._workers = Workers(self._load(source, undo))
            undo.pop_all()
        weakref.finalize(self, self._workers.stop).atexit = False

    @property
    def sessions(self) -> tuple[Session, ...]:
        """Each worker's session. Workers that share weights have the same one."""
        return self._workers.model.sessions

    @property
    def options(self) -> Options:
        """What took effect."""
        return self._workers.model.options

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """As `Session.run`, on the next free worker. Ctrl-C stops the request.

        Args:
            timeout: The most seconds that the request may take, waiting included.

        Raises:
            DeadlineError: It had no answer in time.
            OverloadedError: The queue is full, and `overload` is "error".
        """
        self._workers.check_may_wait()
        request = self._workers.new_request(feeds, outputs, _checked(timeout), copy=False)
        self._workers.submit(request, self.options.overload)
        try:
            return request.result(self._workers.threads)
        except BaseException:
            self._workers.cancel(request)
            raise

    def submit(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, *, timeout: float | None = None
    ) -> PoolFuture:
        """Queue a request as `run` would, and return a future of its outputs or its error.

        Host arrays are copied, so the caller may reuse them at once. Only OverloadedError and
        ClosedError are raised here.
        """
        request = self._workers.new_request(feeds, outputs, _checked(timeout), copy=True)
        future = self._workers.new_future(request)
        admitted = self._workers.submit(request, self.options.overload)
        if admitted and not self._workers.is_own_thread():
            try:
                # In a cycle of callbacks, the request stays in line and its caller goes on.
                wait_unless_deadlocked(admitted, self._workers.threads)
            except BaseException:
                self._workers.cancel(request)
                raise
        return future

    async def run_async(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """As `submit`, awaited. It never blocks the loop. Cancelling the task stops the request."""
        import asyncio

        self._workers.check_may_wait()
        request = self._workers.new_request(feeds, outputs, _checked(timeout), copy=True)
        future = self._workers.new_future(request)
        self._workers.submit(request, self.options.overload)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._workers.cancel(request)
            if (task := asyncio.current_task()) and not task.cancelling() and self.closed:
                raise ClosedError("The Pool was closed before this request ran.") from None
            raise

    def map(
        self,
        requests: Iterable[Feeds],
        outputs: Iterable[str] | None = None,
        *,
        timeout: float | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield what `run` gives for each of `requests`, in order, reading only a few ahead."""
        self._check_open()
        if isinstance(requests, Mapping) or not _is_iterable(requests):
            raise InputError(f"map takes an iterable of feeds, not one {type(requests).__name__}.")
        names = self._workers.model.signature.select(outputs)
        return self._map(requests, None if outputs is None else names, _checked(timeout))

    def warmup(
        self, samples: Iterable[Feeds] | None = None, outputs: Iterable[str] | None = None
    ) -> None:
        """Do every worker's first runs, the first checks of merging, and each bucket's capture.

        The pool serves meanwhile, and `stats` counts none of these runs.

        Args:
            samples: Feeds such as callers will send, of which the first 256 are read. By default,
                they are made from the model.
            outputs: The outputs that callers will ask for. By default, all.

        Raises:
            InputError: A sample is not valid, or none could be made.
            RunError: The model failed on a sample or a bucket.
        """
        from ortkit.serving.warmup import warm_up  # imports onnx

        self._check_can_change(samples)
        with self._changing:
            warm_up(self._workers.model, samples, outputs, lambda: self.closed)

    def reload(
        self,
        model: ModelLike,
        samples: Iterable[Feeds] | None = None,
        outputs: Iterable[str] | None = None,
    ) -> None:
        """Load and warm up a model with the pool's options, and give it every later request.

        The old model answers the requests already made, and is then closed. After any error, it
        goes on serving.

        Args:
            model: As for `Engine.pool`.
            samples: As for `warmup`, whose errors are raised here too.
            outputs: As for `warmup`.

        Raises:
            ModelError: It cannot be loaded, takes other inputs or lacks an output.
            ProviderError: It cannot be loaded on the pool's devices.
        """
        from ortkit.serving.warmup import warm_up  # imports onnx

        self._check_can_change(samples)
        with self._changing:
            old, started, undo = self._workers.model, perf_counter(), ExitStack()
            try:
                new = self._load(locate(model), undo, old)
                names = new.signature.select(outputs)
                sample = warm_up(new, samples, names, lambda: self.closed)
                compatibility.check_outputs(old, new, sample, names)
                self._workers.replace_model(new)
            except BaseException as error:
                if self._workers.model is old:  # Ctrl-C may come just after the swap
                    undo.close()
                    kind = type(error).__name__  # its message may quote a sample's values
                    _log.warning("%s goes on serving: a reload raised %s", old.label, kind)
                raise
        seconds = perf_counter() - started
        _log.info("Reloaded: %s replaced %s in %.2f s", new.label, old.label, seconds)

    def stats(self) -> PoolStats:
        """What the pool has done so far. A closed pool still answers."""
        return self._workers.stats()

    def close(self, *, cancel: bool = False) -> None:
        """Wait for the requests already made or, under `cancel`, stop them."""
        self._workers.close(cancel=cancel)

    @property
    def closed(self) -> bool:
        return self._workers.stopping

    def __exit__(self, *exception: object) -> None:
        self.close(cancel=isinstance(exception[1], KeyboardInterrupt))

    def _load(
        self, source: ModelSource, undo: ExitStack, replacing: PoolModel | None = None
    ) -> PoolModel:
        with unchanged(source.label, [source.path]):  # or the proof could be of another graph
            model = PoolModel(self._open_sessions(source, undo))
            if replacing:
                compatibility.check_declared(replacing, model)
            if not (batching := model.options.batching):
                return model
            from ortkit.serving.batching import with_batching  # imports onnx

            return with_batching(model.sessions, batching)

    def _check_can_change(self, samples: object) -> None:
        self._workers.check_not_forked()
        self._check_open()
        if isinstance(samples, Mapping | str) or not (samples is None or _is_iterable(samples)):
            raise InputError(f"samples is a list of feeds, not one {type(samples).__name__}.")

    def _map(
        self, requests: Iterable[Feeds], names: Sequence[str] | None, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        self._workers.check_may_wait()
        ahead: deque[Request] = deque()
        depth = self._workers.model.prefetch_depth
        try:
            for feeds in requests:
                ahead.append(self._workers.new_request(feeds, names, timeout, copy=True))
                self._workers.submit(ahead[-1], "wait")
                if len(ahead) >= depth:
                    yield ahead[0].result(self._workers.threads)
                    ahead.popleft()
            while ahead:
                yield ahead[0].result(self._workers.threads)
                ahead.popleft()
        finally:
            # The collector may get here under the queue's lock, so leave them for workers to skip.
            for request in reversed(ahead):
                request.end(None, "cancelled")


def times_of(pool: Pool) -> Mapping[str, Histogram]:
    """The "queue", "compute" and "latency" times of completed requests, for ortkit.metrics."""
    return pool._workers.meter.read_times()


def _checked(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    given: object = timeout
    if isinstance(given, bool) or not isinstance(given, Real) or not timeout >= 0:
        raise InputError(f"timeout must be a number of seconds from 0, or None, not {timeout!r}.")
    return float(timeout)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")  # as a torch Dataset is
