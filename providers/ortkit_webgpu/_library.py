"""The runtime's WebGPU plugin library: registered once, and the device that it offers."""

import functools
import importlib.util
import sys
from collections.abc import Mapping
from importlib.metadata import distributions
from typing import Any

from ortkit.errors import ProviderError
from ortkit.plugin import MemoryInfo, Unavailable, library_devices

RUNTIME_NAME = "WebGpuExecutionProvider"
DRIVER_FIX = (
    "Install libvulkan1 and your GPU's Vulkan driver."
    if sys.platform == "linux"
    else "Install or update your GPU's driver."
)
_REINSTALL = "Run: pip install --upgrade --force-reinstall onnxruntime-ep-webgpu"

# Older runtimes do not say which nodes the library took. Before 1.30 they cannot run on raw
# handles, and 1.26 cannot load its kernels at all.
_OLDEST_RUNTIME = (1, 31)


def is_software(device: Any) -> bool:
    """With no GPU, the library can be told to offer itself on the CPU."""
    return bool(device.device.type.name == "CPU")


def describe(device: Any) -> str:
    hardware = device.device
    return hardware.metadata.get("Description") or f"{hardware.vendor} GPU".strip()


@functools.cache
def memory() -> MemoryInfo:
    import onnxruntime

    device = _usable_device()
    allocator = device.memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
    return MemoryInfo(
        name=allocator.name,
        vendor="software" if is_software(device) else device.device.vendor,
        vendor_id=allocator.device_vendor_id,
        allocator=allocator,
    )


def attach(session_options: Any, options: Mapping[str, str]) -> None:
    session_options.add_provider_for_devices([_usable_device()], dict(options))


def _usable_device() -> Any:
    device = find_device()
    if isinstance(device, Unavailable):
        raise ProviderError(f"Provider 'webgpu' cannot run. {device}")
    return device


@functools.cache
def find_device() -> Any:
    """The library's OrtEpDevice, or an Unavailable. This starts no adapter."""
    if importlib.util.find_spec("onnxruntime_ep_webgpu") is None:
        if any(distributions(name="onnxruntime-ep-webgpu")):
            return Unavailable("Its package's files are missing", _REINSTALL, broken=True)
        return Unavailable("The package onnxruntime-ep-webgpu is not installed")
    import onnxruntime

    if tuple(int(part) for part in onnxruntime.__version__.split(".")[:2]) < _OLDEST_RUNTIME:
        oldest = ".".join(map(str, _OLDEST_RUNTIME))
        return Unavailable(
            f"It needs ONNX Runtime {oldest} or later, and this is {onnxruntime.__version__}",
            f'Run: pip install "onnxruntime>={oldest}"',
            broken=True,
        )
    try:
        devices = library_devices("onnxruntime_ep_webgpu")
    except ProviderError as error:
        return Unavailable(str(error), _REINSTALL, broken=True)
    if devices:
        return devices[0]
    return Unavailable(
        "It found no GPU",
        f"{DRIVER_FIX} To test on a software adapter, set ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1.",
    )
