"""A thread that outlives its callers: on CUDA, a graph belongs to the thread that captured it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
_Reply: TypeAlias = tuple[Any, BaseException | None]
_Jobs: TypeAlias = SimpleQueue[tuple[Callable[[], Any], SimpleQueue[_Reply]] | None]


class OwnThread:
    """Not an executor, whose locks Ctrl-C can leave held. It ends when this object does."""

    def __init__(self) -> None:
        self._jobs: _Jobs = SimpleQueue()
        threading.Thread(target=_work, args=[self._jobs], name="ortkit-replay", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def call(self, function: Callable[[], _Result]) -> _Result:
        replies: SimpleQueue[_Reply] = SimpleQueue()
        self._jobs.put((function, replies))
        result, error = replies.get()
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del error  # or it and this frame would hold each other, and the session


def _work(jobs: _Jobs) -> None:
    while job := jobs.get():
        function, replies = job
        try:
            reply: list[_Reply] = [(function(), None)]
        except BaseException as error:
            reply = [(None, error)]
        del job, function  # before the caller wakes, so that it can free the session
        replies.put(reply.pop())
