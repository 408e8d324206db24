"""The process's one WebGPU adapter: started on first use, and left alone in a forked child."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any

from ortkit.errors import ProviderError
from ortkit.plugin import explain_error
from ortkit_webgpu import _library

OPTION_KEYS = (
    "dawnBackendType",
    "defaultBufferCacheMode",
    "enableRobustness",
    "maxNumPendingDispatches",
    "maxStorageBufferBindingSize",
    "powerPreference",
    "queryResolveBufferCacheMode",
    "storageBufferCacheMode",
    "uniformBufferCacheMode",
    "validationMode",
)
"""What the library reads when the adapter starts, and ignores from then on."""

# A graph with no nodes, whose input "x" is its output.
_EMPTY_MODEL = "08093a191201675a090a017812040a02080162090a017812040a02080142040a001011"
_LOG_FATAL_ONLY = 4

# The core calls every hook that gets here under the provider's lock.
_session: Any = None  # the adapter lives as long as a session does
_started_in = 0
_started_with: dict[str, str] = {}


def start(options: Mapping[str, str] | None = None) -> None:
    """Start the adapter through a session, which raises where an allocation would abort."""
    global _session, _started_in
    wanted = {key: value for key, value in (options or {}).items() if key in OPTION_KEYS}
    if _session is None:
        _session, _started_in = _open(wanted), os.getpid()
        _started_with.update(wanted)
    if _started_in != os.getpid():
        raise ProviderError(
            "WebGPU was started before this process forked, and its driver's threads did not come "
            "along. Start workers with 'spawn', or fork before using it."
        )
    for key, value in wanted.items():
        if _started_with.get(key) != value:
            raise ProviderError(
                f"Provider 'webgpu' cannot set {key} to {value!r}: the process has one adapter, "
                "which has already started. Give that option to the first WebGPU session."
            )


def is_started() -> bool:
    return _session is not None


def _open(options: Mapping[str, str]) -> Any:
    import onnxruntime

    # Not by its public name, which `compat.install` may have given to the drop-in class.
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = _LOG_FATAL_ONLY
    _library.attach(settings, options)
    try:
        return InferenceSession(bytes.fromhex(_EMPTY_MODEL), settings, enable_fallback=0)
    except Exception as error:
        fix = f"Check the options {dict(options)}." if options else _library.DRIVER_FIX
        reason = explain_error(error)
        raise ProviderError(f"WebGPU cannot start its adapter: {reason}. {fix}") from error


def _disown() -> None:
    """Destroying the session at a forked child's exit would wait for threads that are gone."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_session))
    # The driver's C exit handlers wait for those threads too. The newest handler runs first, so
    # this one ends the child before them, with its exit status. Only glibc has on_exit.
    if _session is not None and hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc._exit, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
