"""Copying an onnxruntime.SessionOptions, for which the runtime has no call."""

import threading
from typing import Any

from ortkit.runtime.lifecycle import unlocked_after_fork
from ortkit.runtime.loader import load
from ortkit.runtime.values import EMPTY_MODEL

_lock = unlocked_after_fork(threading.Lock())


def copy_settings(settings: Any) -> Any | None:
    """A copy that lacks only the custom operators. None if there can be no such copy.

    A session reports its settings as a copy, even before it is initialised.
    """
    if settings.has_providers():
        return None
    with _lock:
        profiles = settings.enable_profiling
        try:
            if profiles:  # or the session would start a file
                settings.enable_profiling = False
            session = load().capi._pybind_state.InferenceSession(
                settings, EMPTY_MODEL, False, False
            )
        except Exception:  # as under an entry that asks for ORT format
            return None
        finally:
            if profiles:
                settings.enable_profiling = True
    copy = session.session_options
    copy.enable_profiling = profiles
    return copy
