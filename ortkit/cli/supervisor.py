"""Running work that may never end, so that Ctrl-C and --timeout still do their job.

No signal can interrupt a call into the runtime. So the work runs on a thread of its own, and the
main thread, which only waits, can stop waiting.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import TypeVar

from ortkit.cli.console import Progress, stdout_reserved
from ortkit.cli.failures import Interrupted, Stopped

_T = TypeVar("_T")

_THREAD_NAME = "ortkit-work"
_POLL_SECONDS = 0.1  # on Windows, Ctrl-C does not break a wait


def supervise(work: Callable[[], _T], progress: Progress, timeout: float | None = None) -> _T:
    """What `work` returns or raises, or else Stopped."""
    outcome: Future[_T] = Future()
    thread = threading.Thread(target=_settle, args=(outcome, work), name=_THREAD_NAME, daemon=True)
    start = monotonic()
    with stdout_reserved(), progress:
        try:
            thread.start()
            while not wait([outcome], _POLL_SECONDS).done:
                if timeout is not None and monotonic() - start > timeout:
                    raise Stopped(
                        f"Stopped by --timeout after {timeout:g} s (at: {progress.stage}). "
                        "Raise it, unless the model never ends on these inputs."
                    )
            thread.join()
        except KeyboardInterrupt:
            raise Interrupted(f"Interrupted (at: {progress.stage}).") from None
    return outcome.result()


def leave_if_work_is_stuck(status: int) -> None:
    """End the process here if work is still running: a normal exit under it would hang or abort."""
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(status)


@contextmanager
def stop_signals_as_ctrl_c() -> Iterator[None]:
    """So that a command cleans up when `timeout`, a container or a closed terminal stops it."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    with ExitStack() as restoring:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            if (previous := signal.getsignal(number)) not in (signal.SIG_IGN, None):  # as by nohup
                restoring.callback(signal.signal, number, previous)
                signal.signal(number, _interrupt)
        yield


def _interrupt(number: int, frame: object) -> None:
    if number != signal.SIGTERM:  # a terminal and its shell each send a hang-up
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _settle(outcome: Future[_T], work: Callable[[], _T]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
