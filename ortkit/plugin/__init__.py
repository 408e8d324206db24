"""Everything that a provider plugin needs. docs/hooks.md is the reference."""

from ortkit.memory.buffer import Buffer
from ortkit.memory.capsule import to_capsule
from ortkit.memory.dlpack import import_host as import_host_dlpack
from ortkit.memory.pointer import import_host as import_host_pointer
from ortkit.memory.spec import HOST_MEMORY, MemoryInfo, TensorSpec
from ortkit.options import Options
from ortkit.plugin.hookspecs import hookimpl
from ortkit.plugin.records import DeviceInfo, ProviderInfo, SessionConfig, Unavailable

__all__ = [
    "HOST_MEMORY",
    "Buffer",
    "DeviceInfo",
    "MemoryInfo",
    "Options",
    "ProviderInfo",
    "SessionConfig",
    "TensorSpec",
    "Unavailable",
    "hookimpl",
    "import_host_dlpack",
    "import_host_pointer",
    "to_capsule",
]
