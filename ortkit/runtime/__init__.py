"""The core's only door to onnxruntime: its version differences and private names stay here."""

from ortkit.runtime import session, values
from ortkit.runtime.loader import CPU_RUNTIME_NAME, explain, load
from ortkit.runtime.session import NativeBinding, NativeSession, RunControl, new_control
from ortkit.runtime.values import NativeValue, Place

__all__ = [
    "CPU_RUNTIME_NAME",
    "NativeBinding",
    "NativeSession",
    "NativeValue",
    "Place",
    "RunControl",
    "explain",
    "load",
    "new_control",
    "session",
    "values",
]
