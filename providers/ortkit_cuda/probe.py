"""Finding the devices, or the first thing that stands in their way."""

from __future__ import annotations

import importlib.util
import os
import sys
from contextlib import suppress
from fnmatch import fnmatch
from importlib.metadata import distributions
from pathlib import Path

from ortkit.plugin import DeviceInfo, Unavailable
from ortkit_cuda import libraries
from ortkit_cuda.settings import release

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_CUDNN_ON_DEMAND = (1, 28)  # from this runtime on, the Linux wheel does not link to cuDNN
_IN_A_CONTAINER = "In a container, pass the GPU in, as with docker run --gpus all."
_NVIDIA_GPU_ON_THE_BUS = "pci:v000010DEd*bc03*"  # by vendor, and the class of display controllers
_BUS = Path("/sys/bus/pci/devices")


def wrong_wheel(package: str) -> Unavailable:
    """This starts no driver, which would be slow and would spoil CUDA for a forked child."""
    is_overwritten = any(distributions(name="onnxruntime-gpu"))
    # Whoever installed a wheel for another accelerator has chosen that one.
    has_gpu = is_overwritten or (package == "onnxruntime" and libraries.load(_DRIVER))
    installed = f"{package} onnxruntime-gpu" if is_overwritten else package
    wanted = '"onnxruntime-gpu[cuda,cudnn]" cuda-bindings'
    fix = f"Run: pip uninstall {installed}, then: pip install {wanted}"
    return _fault("The installed ONNX Runtime was built without CUDA", fix, has_gpu=has_gpu)


def probe(cuda_version: str, runtime_version: str) -> list[DeviceInfo] | Unavailable:
    """`cuda_version` is what the runtime was built for, such as "13.0", or "" if it does not say.

    The cheap checks come first: the libraries take a second to load.
    """
    major = int(cuda_version.partition(".")[0] or 0)
    if not libraries.load(_DRIVER):
        return _no_driver()
    if not _has_bindings():
        return _fault("NVIDIA's cuda-bindings are missing", "Run: pip install cuda-bindings")
    devices = _devices(major)
    if isinstance(devices, Unavailable) or not major:
        return devices
    needs_cudnn = sys.platform != "linux" or release(runtime_version) < _CUDNN_ON_DEMAND
    return libraries.preload(major, needs_cudnn=needs_cudnn) or devices


def _has_bindings() -> bool:
    return all(importlib.util.find_spec(name) for name in ("cuda", "cuda.bindings"))


def _devices(major: int) -> list[DeviceInfo] | Unavailable:
    try:
        from ortkit_cuda import driver
    except (ImportError, OSError) as error:
        fix = "Run: pip install --force-reinstall cuda-bindings"
        return _fault(f"NVIDIA's cuda-bindings cannot be imported ({error})", fix)
    try:
        names = driver.device_names()
        supported = driver.version()
    except driver.DriverError as error:
        if error.status == "STUB_LIBRARY":  # the toolkit's stand-in, which is only for linking
            return _no_driver()
        if error.status == "NO_DEVICE":
            return _no_device()
        return _fault(str(error), "Check nvidia-smi. After a driver upgrade, reboot.")
    except RuntimeError as error:  # how the bindings report a function that the driver lacks
        return _fault(f"The NVIDIA driver is too old ({error})", "Upgrade the driver.")
    if supported[0] < major:
        return _fault(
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
    return _fault("The NVIDIA driver finds no GPU", fix, has_gpu=_is_on_the_bus())


def _no_driver() -> Unavailable:
    fix = f"On a machine with an NVIDIA GPU, install its driver. {_IN_A_CONTAINER}"
    return _fault(f"There is no NVIDIA driver ({_DRIVER})", fix, has_gpu=_is_on_the_bus())


def _fault(reason: str, fix: str, *, has_gpu: bool = True) -> Unavailable:
    return Unavailable(reason, fix, broken=has_gpu and not _gpus_are_hidden())


def _gpus_are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _is_on_the_bus() -> bool:
    """Whether Linux lists an NVIDIA GPU, which it does with no driver and inside a container."""
    with suppress(OSError):
        names = (file.read_text() for file in _BUS.glob("*/modalias"))
        return any(fnmatch(name, _NVIDIA_GPU_ON_THE_BUS) for name in names)
    return False
