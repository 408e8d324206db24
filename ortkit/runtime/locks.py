"""The lock of a provider that must not be entered twice at once."""

from __future__ import annotations

import _thread
import weakref
from collections import deque
from typing import Any, TypeVar

from ortkit.runtime import lifecycle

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

    def sweep(self) -> None:
        """Free what was collected while the lock was busy, if it is free now."""


class SerialLock(_thread.RLock, DeviceLock):  # type: ignore[misc]
    """A re-entrant lock. Freeing device memory enters the provider too, so it covers that.

    It is entered and left in C, where Ctrl-C cannot come between the two and leave it held. The
    collector can run anywhere and must never wait, so what it frees while the lock is busy stays
    until the next `sweep`.
    """

    def __init__(self) -> None:
        self._garbage: deque[dict[str, Any]] = deque()
        lifecycle.unlocked_after_fork(self)

    def guard_release(self, holder: _Holder) -> _Holder:
        weakref.finalize(holder, self._discard, vars(holder)).atexit = False
        return lifecycle.leaked_after_fork(holder)

    def sweep(self) -> None:
        if not self._garbage or self._is_owned():  # type: ignore[attr-defined]
            return
        try:
            if self.acquire(blocking=False):
                while self._garbage:
                    self._garbage.popleft().clear()
        finally:
            if self._is_owned():  # type: ignore[attr-defined]
                self.release()

    def _discard(self, attributes: dict[str, Any]) -> None:
        self._garbage.append(attributes)
        self.sweep()


NO_LOCK = DeviceLock()
