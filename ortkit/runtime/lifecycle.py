"""Keeping native sessions from crashing a forked child or an exiting interpreter."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
import weakref
from typing import Protocol


class Tracked(Protocol):
    def disown(self, *, parent_had_threads: bool) -> None: ...

    def stop_other_threads(self) -> None: ...


_live: weakref.WeakSet[Tracked] = weakref.WeakSet()
_exiting_thread: int | None = None
_threads_at_fork = 0


def track(session: Tracked) -> None:
    _live.add(session)


def end_thread_if_exiting() -> None:
    """Quietly end a daemon thread that would be in native code when the interpreter stops."""
    if _exiting_thread not in (None, threading.get_ident()):
        raise SystemExit


def _snapshot() -> list[Tracked]:
    while True:
        try:
            return list(_live)
        except RuntimeError:  # another thread made a session meanwhile
            continue


def _before_fork() -> None:
    global _threads_at_fork
    _threads_at_fork = len(sys._current_frames())


def _after_fork_in_child() -> None:
    for session in _snapshot():
        session.disown(parent_had_threads=_threads_at_fork > 1)


@atexit.register
def _leave_native_code() -> None:
    """A daemon thread that comes back from a run during finalisation aborts the process."""
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    for session in _snapshot():
        session.stop_other_threads()
    # Every call that releases the GIL inside the runtime is made from that module.
    while any(
        thread != _exiting_thread and frame.f_globals.get("__name__") == "ortkit.runtime.session"
        for thread, frame in sys._current_frames().items()
    ):
        time.sleep(0.002)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
