"""The core's only door to onnxruntime: its version differences and private names stay here."""

from ortkit.runtime import fatal, values
from ortkit.runtime.lifecycle import end_thread_if_exiting, leaked_after_fork, unlocked_after_fork
from ortkit.runtime.loader import (
    CPU_RUNTIME_NAME,
    config_entry,
    explain,
    load,
    message_of,
    model_argument,
    native_text,
    session_class,
    short_name,
)
from ortkit.runtime.locks import NO_LOCK, DeviceLock, SerialLock
from ortkit.runtime.session import (
    NativeBinding,
    NativeSession,
    RunControl,
    nodes_on_cpu,
    record_placement,
)
from ortkit.runtime.settings import bound_spinning, copy_settings
from ortkit.runtime.values import NativeValue, Place

__all__ = [
    "CPU_RUNTIME_NAME",
    "NO_LOCK",
    "DeviceLock",
    "NativeBinding",
    "NativeSession",
    "NativeValue",
    "Place",
    "RunControl",
    "SerialLock",
    "bound_spinning",
    "config_entry",
    "copy_settings",
    "end_thread_if_exiting",
    "explain",
    "fatal",
    "leaked_after_fork",
    "load",
    "message_of",
    "model_argument",
    "native_text",
    "nodes_on_cpu",
    "record_placement",
    "session_class",
    "short_name",
    "unlocked_after_fork",
    "values",
]
