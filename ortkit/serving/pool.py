"""Pool: a fixed number of workers that serve requests from any thread or event loop."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortkit._closing import Closeable
from ortkit.device import Tensor
from ortkit.errors import ClosedError, OrtkitError
from ortkit.memory import dlpack
from ortkit.options import Options
from ortkit.session import Session
from ortkit.session.feeds import Feeds

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ortkit.serving.workers import Request

_AHEAD_PER_WORKER = 2  # enough that no worker idles while `map`'s consumer takes a result


class Pool(Closeable):
    """Workers over one model. Make one with `Engine.pool`."""

    def __init__(self, sessions: Sequence[Session], options: Options) -> None:
        from ortkit.serving import workers  # concurrent.futures is slow to import

        self.sessions: tuple[Session, ...] = tuple(sessions)
        """Each worker's session. Workers that share weights have the same one."""
        self.options = options
        """What took effect."""
        self._request = workers.Request
        self._workers = workers.Workers(sessions)
        weakref.finalize(self, self._workers.stop).atexit = False

    def run(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """As `Session.run`, on the next free worker. Ctrl-C stops the request."""
        return _result(self._submit(feeds, outputs))

    def submit(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> Future[dict[str, Any]]:
        """Queue a request. Host arrays are copied, so the caller may reuse them at once."""
        return self._submit(_snapshot(feeds), outputs).future

    async def run_async(self, feeds: Feeds, outputs: Iterable[str] | None = None) -> dict[str, Any]:
        """As `submit`, awaited. Cancelling the task stops the request."""
        import asyncio

        request = self._submit(_snapshot(feeds), outputs)
        try:
            return await asyncio.wrap_future(request.future)
        except asyncio.CancelledError:
            request.stop()
            raise

    def map(
        self, requests: Iterable[Feeds], outputs: Iterable[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Results in the order of `requests`, which is read only a few items ahead."""
        self._check_open()
        return self._map(requests, self.sessions[0]._model.signature.select(outputs))

    def close(self, *, cancel: bool = False) -> None:
        """Wait for the requests already made or, under `cancel`, stop them."""
        self._workers.stop(cancel=cancel)
        if self._workers.join():
            for session in self.sessions:
                session.close()

    @property
    def closed(self) -> bool:
        return self._workers.stopping

    def __exit__(self, *exception: object) -> None:
        self.close(cancel=isinstance(exception[1], KeyboardInterrupt))

    def _submit(self, feeds: Feeds, outputs: Iterable[str] | None) -> Request:
        request = self._request(feeds, list(outputs) if isinstance(outputs, list) else outputs)
        self._workers.submit(request)
        return request

    def _map(self, requests: Iterable[Feeds], names: Sequence[str]) -> Iterator[dict[str, Any]]:
        ahead: deque[Request] = deque()
        try:
            for feeds in requests:
                ahead.append(self._submit(_snapshot(feeds), names))
                if len(ahead) >= _AHEAD_PER_WORKER * len(self.sessions):
                    yield _result(ahead.popleft())
            while ahead:
                yield _result(ahead.popleft())
        finally:
            for request in ahead:
                request.stop()


def _result(request: Request) -> dict[str, Any]:
    try:
        return request.future.result()
    except BaseException:
        request.stop()
        if request.future.cancelled() and not isinstance(sys.exception(), KeyboardInterrupt):
            raise ClosedError("The Pool was closed before this request ran.") from None
        raise


def _snapshot(value: Any) -> Any:
    """`value` with its host data copied. What is not understood is left for the run to refuse."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_snapshot(item) for item in value]
    try:
        if isinstance(value, Tensor):
            buffer = value._open_buffer()
            return Tensor(value.device, buffer) if buffer.storage is None else value.to_numpy()
        if dlpack.is_producer(value) and dlpack.is_on_host(value):
            return dlpack.import_host(value, copy=True).read()
    except OrtkitError:
        pass
    return value
