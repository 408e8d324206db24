"""The lock of a provider that must not be entered twice at once."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager
from typing import Any, TypeVar

_Holder = TypeVar("_Holder")


class DeviceLock:
    """No lock at all: what a provider that is thread-safe gets."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def guard_release(self, holder: _Holder) -> _Holder:
        """Have what `holder` holds be freed under this lock, once `holder` is collected."""
        return holder


class SerialLock(DeviceLock):
    """A re-entrant lock. Freeing device memory enters the provider too, so it covers that.

    The collector can run anywhere and must never wait, so what it frees while the lock is busy
    is left for the thread that has the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0
        self._garbage: deque[dict[str, Any]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        self._lock.release()
        self._sweep()

    def guard_release(self, holder: _Holder) -> _Holder:
        weakref.finalize(holder, self._discard, vars(holder)).atexit = False
        return holder

    def _discard(self, attributes: dict[str, Any]) -> None:
        self._garbage.append(attributes)
        self._sweep()

    def _sweep(self) -> None:
        while self._garbage and self._lock.acquire(blocking=False):
            try:
                if self._depth:  # this very thread is inside the provider, and sweeps on leaving
                    return
                if self._garbage:
                    self._garbage.popleft().clear()
            finally:
                self._lock.release()


class NestedLock(DeviceLock):
    """A lock with a provider's own context manager inside it."""

    def __init__(self, outer: DeviceLock, inner: AbstractContextManager[Any]) -> None:
        self._outer = outer
        self._inner = inner

    def __enter__(self) -> None:
        self._outer.__enter__()
        try:
            self._inner.__enter__()
        except BaseException:
            self._outer.__exit__()
            raise

    def __exit__(self, *exception: Any) -> None:
        try:
            self._inner.__exit__(*exception)
        finally:
            self._outer.__exit__()

    def guard_release(self, holder: _Holder) -> _Holder:
        return self._outer.guard_release(holder)


NO_LOCK = DeviceLock()
