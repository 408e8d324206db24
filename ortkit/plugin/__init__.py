"""Everything that a provider plugin needs. docs/hooks.md is the reference."""

from ortkit.memory.buffer import Buffer
from ortkit.memory.capsule import DLPackTensor, to_capsule
from ortkit.memory.dlpack import device_of as dlpack_device
from ortkit.memory.dlpack import import_host as import_host_dlpack
from ortkit.memory.dlpack import take as take_dlpack
from ortkit.memory.pointer import import_host as import_host_pointer
from ortkit.memory.spec import HOST_MEMORY, MemoryInfo, TensorSpec
from ortkit.options import Options
from ortkit.plugin.hookspecs import hookimpl
from ortkit.plugin.libraries import library_devices
from ortkit.plugin.model_info import ModelInfo
from ortkit.plugin.records import DeviceInfo, ProviderInfo, SessionConfig, TuningChoice, Unavailable
from ortkit.runtime import explain as explain_error

__all__ = [
    "HOST_MEMORY",
    "Buffer",
    "DLPackTensor",
    "DeviceInfo",
    "MemoryInfo",
    "ModelInfo",
    "Options",
    "ProviderInfo",
    "SessionConfig",
    "TensorSpec",
    "TuningChoice",
    "Unavailable",
    "dlpack_device",
    "explain_error",
    "hookimpl",
    "import_host_dlpack",
    "import_host_pointer",
    "library_devices",
    "take_dlpack",
    "to_capsule",
]
