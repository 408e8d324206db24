"""The future that `Pool.submit` returns."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ortkit.serving.reentry import takes_pool_locks

takes_pool_locks(__name__)


class PoolFuture(Future[dict[str, Any]]):
    """A Future that, once it has a result or an error, also says where its time went."""

    queue_ms: float = 0.0
    """From the call until a worker took the request."""
    compute_ms: float = 0.0
    """From then until the answer."""

    def __init__(self, withdraw: Callable[[], object]) -> None:
        super().__init__()
        self._withdraw = withdraw

    def cancel(self) -> bool:
        """Give up the request's place in the queue, unless a worker has already taken it."""
        if cancelled := super().cancel():
            self._withdraw()
        return cancelled

    def _settle(self, answer: dict[str, Any] | BaseException, queued: float, ran: float) -> None:
        self.queue_ms, self.compute_ms = queued * 1000, ran * 1000
        if isinstance(answer, BaseException):
            self.set_exception(answer)
        else:
            self.set_result(answer)
