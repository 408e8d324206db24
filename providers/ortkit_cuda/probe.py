"""Finding the devices, or the first thing that stands in their way."""

from __future__ import annotations

import importlib.util
import os
import sys

from ortkit.plugin import DeviceInfo, Unavailable
from ortkit_cuda import libraries

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CUDNN_ON_DEMAND = (1, 28)  # from this runtime on, the Linux wheel does not link to cuDNN
_IN_A_CONTAINER = "In a container, pass the GPU in, as with docker run --gpus all."
_NO_DRIVER = Unavailable(
    f"There is no NVIDIA driver ({_DRIVER})",
    f"On a machine with an NVIDIA GPU, install its driver. {_IN_A_CONTAINER}",
)


def probe(cuda_version: str, runtime_version: str) -> list[DeviceInfo] | Unavailable:
    """`cuda_version` is what the runtime was built for, such as "13.0", or "" if it does not say.

    The cheap checks come first: the libraries take a second to load.
    """
    major = int(cuda_version.partition(".")[0] or 0)
    if not libraries.load(_DRIVER):
        return _NO_DRIVER
    if not _has_bindings():
        return Unavailable("NVIDIA's cuda-bindings are missing", "Run: pip install cuda-bindings")
    devices = _devices(major)
    if isinstance(devices, Unavailable) or not major:
        return devices
    release = tuple(map(int, runtime_version.split(".")[:2]))
    needs_cudnn = sys.platform != "linux" or release < _CUDNN_ON_DEMAND
    return libraries.preload(major, needs_cudnn=needs_cudnn) or devices


def _has_bindings() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.bindings"))


def _devices(major: int) -> list[DeviceInfo] | Unavailable:
    from ortkit_cuda import driver

    try:
        names = driver.device_names()
        supported = driver.version()
    except driver.DriverError as error:
        if error.status == "STUB_LIBRARY":  # the toolkit's stand-in, which is only for linking
            return _NO_DRIVER
        if error.status == "NO_DEVICE":
            return _no_device()
        return Unavailable(str(error), "Check nvidia-smi. After a driver upgrade, reboot.")
    except RuntimeError as error:  # how the bindings report a function that the driver lacks
        return Unavailable(f"The NVIDIA driver is too old ({error})", "Upgrade the driver.")
    if supported[0] < major:
        return Unavailable(
            f"The NVIDIA driver runs CUDA up to {supported[0]}.{supported[1]}, and this "
            f"onnxruntime-gpu needs CUDA {major}",
            f"Upgrade the driver, or install an onnxruntime-gpu built for CUDA {supported[0]}.",
        )
    devices = [DeviceInfo(device_id=index, name=name) for index, name in enumerate(names)]
    return devices or _no_device()


def _no_device() -> Unavailable:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    fix = f"Check that nvidia-smi lists one. {_IN_A_CONTAINER}"
    if visible is not None:
        fix = f"CUDA_VISIBLE_DEVICES is {visible!r}: unset it, or name a GPU that exists."
    return Unavailable("The NVIDIA driver finds no GPU", fix)
