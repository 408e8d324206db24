"""The process's one WebGPU adapter: starting it, and waiting for it."""

import threading
from collections.abc import Mapping
from typing import Any

from ortkit.errors import ProviderError
from ortkit.plugin import Unavailable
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

_lock = threading.Lock()
_session: Any = None  # the adapter lives as long as a session does
_started_with: dict[str, str] = {}


def start(options: Mapping[str, str] | None = None) -> None:
    """Start the adapter through a session, which raises where an allocation would abort."""
    global _session
    wanted = {key: value for key, value in (options or {}).items() if key in OPTION_KEYS}
    with _lock:
        if _session is None:
            opened = _open(wanted)
            if isinstance(opened, Unavailable):
                raise ProviderError(f"Provider 'webgpu' cannot run. {opened}")
            _session = opened
            _started_with.update(wanted)
    for key, value in wanted.items():
        if _started_with.get(key) != value:
            raise ProviderError(
                f"Provider 'webgpu' cannot set {key} to {value!r}: the process has one adapter, "
                "which has already started. Give that option to the first WebGPU session."
            )


def is_started() -> bool:
    return _session is not None


def why_unusable() -> Unavailable | None:
    """Try the driver, and let the adapter go again so that its options stay open."""
    with _lock:
        opened = _session or _open({})
    return opened if isinstance(opened, Unavailable) else None


def _open(options: Mapping[str, str]) -> Any:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = settings.inter_op_num_threads = 1
    settings.log_severity_level = _LOG_FATAL_ONLY
    _library.attach(settings, options)
    try:
        return onnxruntime.InferenceSession(
            bytes.fromhex(_EMPTY_MODEL), settings, enable_fallback=0
        )
    except Exception as error:
        fix = f"Check the options {dict(options)}." if options else _library.DRIVER_FIX
        return Unavailable(f"Its adapter did not start: {error}", fix)
