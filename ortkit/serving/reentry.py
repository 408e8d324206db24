"""Whether a call comes from a signal handler whose thread may hold a pool's locks."""

import inspect
import threading
import traceback
from itertools import dropwhile

# Every way to a lock that a worker needs leads through one of these.
_TAKE_LOCKS = (
    "ortkit.serving.pool",
    "ortkit.serving.workers",
    "ortkit.serving.future",
    "ortkit.session",
    "concurrent.futures._base",
)


def is_reentrant() -> bool:
    """Whether the main thread got here from code that it ran in the middle of a pool's work.

    The stack is read, since a flag would cost every request and miss the locks of futures.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    callers = dropwhile(lambda module: module.startswith("ortkit.serving."), modules)
    return any(module.startswith(_TAKE_LOCKS) for module in callers)
