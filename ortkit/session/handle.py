"""What a Binding, a Scratchpad and a State have in common."""

import threading
from typing import Generic, TypeVar

from ortkit._util.closing import Closeable
from ortkit.runtime import unlocked_after_fork

_Contents = TypeVar("_Contents")


class Handle(Closeable, Generic[_Contents]):
    """Closing it only drops its contents, so a run that is under way keeps them to its end."""

    def __init__(self, session: object, state: _Contents) -> None:
        self._session = session  # an engine holds its sessions weakly, and must still close this
        self._state: _Contents | None = state
        self._lock = unlocked_after_fork(threading.Lock())

    def close(self) -> None:
        self._state = None

    @property
    def closed(self) -> bool:
        return self._state is None

    def _open_state(self) -> _Contents:
        state = self._state
        if state is None:
            raise self._closed_error()
        return state
