"""Keeping native sessions from crashing a forked child or an exiting interpreter."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from types import FrameType
from typing import Any, Protocol, TypeVar


class Tracked(Protocol):
    def disown(self, *, parent_had_threads: bool) -> None: ...

    def stop_other_threads(self) -> None: ...


_Item = TypeVar("_Item")

_CALLING_MODULE = "ortkit.runtime.session"  # every load and run of a Session goes through it

_sessions: weakref.WeakSet[Tracked] = weakref.WeakSet()
_to_leak: weakref.WeakSet[Any] = weakref.WeakSet()
_to_unlock: weakref.WeakSet[Any] = weakref.WeakSet()
_exiting_thread: int | None = None
_threads_at_fork = 0


def track(session: Tracked) -> None:
    _sessions.add(session)


def leaked_after_fork(holder: _Item) -> _Item:
    """A forked child must never free this: its destructor needs threads that are gone."""
    _to_leak.add(holder)
    return holder


def unlocked_after_fork(lock: _Item) -> _Item:
    """In a forked child, the thread that held this lock is not there to release it."""
    _to_unlock.add(lock)
    return lock


def end_thread_if_exiting() -> None:
    """Quietly end a daemon thread that would be in native code when the interpreter stops."""
    if _exiting_thread not in (None, threading.get_ident()):
        raise SystemExit


def _snapshot(items: weakref.WeakSet[_Item]) -> list[_Item]:
    while True:
        try:
            return list(items)
        except RuntimeError:  # another thread added one meanwhile
            continue


def _before_fork() -> None:
    global _threads_at_fork
    _threads_at_fork = len(sys._current_frames())


def _after_fork_in_child() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_to_leak)))
    for lock in _to_unlock:
        lock._at_fork_reinit()
    for session in _sessions:
        session.disown(parent_had_threads=_threads_at_fork > 1)


@atexit.register
def _leave_native_code() -> None:
    """A daemon thread that comes back from a run during finalisation aborts the process."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for session in _snapshot(_sessions):
        session.stop_other_threads()
    while any(
        thread != _exiting_thread and _is_in_the_runtime(frame)
        for thread, frame in sys._current_frames().items()
    ):
        time.sleep(0.002)


def _is_in_the_runtime(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") != _CALLING_MODULE:
        frame = frame.f_back
    return frame is not None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
