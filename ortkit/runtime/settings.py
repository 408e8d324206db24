"""Copying an onnxruntime.SessionOptions, and limiting how long its idle threads spin."""

import threading
from typing import Any

from ortkit.runtime.lifecycle import unlocked_after_fork
from ortkit.runtime.loader import config_entry, load
from ortkit.runtime.values import EMPTY_MODEL

# Long enough to span the gap between calls made back to back. Runtimes before 1.32 ignore it.
_SPIN_MICROSECONDS = 1000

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


def bound_spinning(settings: Any) -> None:
    """Limit the spin on an onnxruntime.SessionOptions that has no limit of its own."""
    for threads in ("intra_op", "inter_op"):
        key = f"session.{threads}.spin_duration_us"
        if config_entry(settings, key) is None:
            settings.add_session_config_entry(key, str(_SPIN_MICROSECONDS))
