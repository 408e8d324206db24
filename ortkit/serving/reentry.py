"""Whether a call comes from a signal handler whose thread may hold a pool's locks."""

import inspect
import threading
import traceback
from concurrent.futures import Future
from itertools import dropwhile

from ortkit import session

# Every way to a lock that a worker needs leads through one of these modules or packages. Their
# names are never spelled out, so that moving one cannot disable the check.
_lock_takers = [session.__name__, Future.__module__]


def takes_pool_locks(module: str) -> None:
    """Count a call from inside this module as re-entrant. Pass `__name__`."""
    _lock_takers.append(module)


def is_reentrant() -> bool:
    """Whether the main thread got here from code that it ran in the middle of a pool's work.

    The stack is read, since a flag would cost every request and miss the locks of futures.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in stack)
    callers = dropwhile(lambda module: module.startswith(f"{__package__}."), modules)
    return any(module.startswith(tuple(_lock_takers)) for module in callers)
