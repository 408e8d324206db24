"""The CPU provider. Its memory is the host's, so every import borrows."""

import platform
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortkit.plugin import (
    HOST_MEMORY,
    Buffer,
    DeviceInfo,
    MemoryInfo,
    Options,
    ProviderInfo,
    SessionConfig,
    TensorSpec,
    hookimpl,
    import_host_dlpack,
    import_host_pointer,
)


@hookimpl
def ortkit_provider_info() -> ProviderInfo:
    return ProviderInfo(
        name="cpu",
        runtime_name="CPUExecutionProvider",
        api_version=1,
        priority=10,
        option_keys=(),
    )


@hookimpl
def ortkit_probe() -> list[DeviceInfo]:
    return [DeviceInfo(name=f"{platform.machine()} CPU")]


@hookimpl
def ortkit_memory_info(pinned: bool) -> MemoryInfo | None:
    return None if pinned else HOST_MEMORY


@hookimpl
def ortkit_session_config(options: Options) -> SessionConfig:
    return SessionConfig.from_options(options)


@hookimpl
def ortkit_allocate(spec: TensorSpec) -> Buffer:
    return Buffer.allocate(spec)


@hookimpl
def ortkit_import_host(array: NDArray[Any]) -> Buffer:
    return Buffer.from_array(array)


@hookimpl
def ortkit_import_dlpack(source: object, copy: bool | None) -> Buffer:
    return import_host_dlpack(source, copy)


@hookimpl
def ortkit_import_pointer(
    address: int, spec: TensorSpec, owner: object, kind: str | None
) -> Buffer | None:
    return import_host_pointer(address, spec, owner) if kind is None else None


@hookimpl
def ortkit_export_host(buffer: Buffer, out: NDArray[Any]) -> None:
    np.copyto(out, buffer.read())
