"""Loading TensorRT from where pip puts it, as the runtime does not look there."""

import ctypes.util
import sys
from pathlib import Path

from ortkit.plugin import Unavailable
from ortkit_cuda.libraries import load

_TENSORRT, _CUDNN = 10, 9
_FOLDERS = ("tensorrt_libs", "nvidia/cudnn/lib", "nvidia/cudnn/bin", "torch/lib")
_PARTS = ("nvinfer", "nvonnxparser")  # in the order in which they need each other


def preload(cuda_version: str) -> Unavailable | None:
    """Load what the runtime's TensorRT library links to, or say what is missing."""
    # Entries that are not absolute stand for the working folder, which is no place to load from.
    roots = [root for root in map(Path, sys.path) if root.is_absolute()]
    folders = [root / name for root in roots for name in _FOLDERS]
    cudnn = f"cudnn64_{_CUDNN}.dll" if sys.platform == "win32" else f"libcudnn.so.{_CUDNN}"
    missing = [name for name in (*map(_file_name, _PARTS), cudnn) if not load(name, folders)]
    if not missing:
        load(_file_name("nvinfer_plugin"), folders)  # the runtime opens it, and can do without
        return None
    reason = (
        f"It needs TensorRT {_TENSORRT} and cuDNN {_CUDNN}, and cannot load {', '.join(missing)}"
    )
    found = {path.name for folder in folders for path in folder.glob(_file_name("nvinfer", "*"))}
    found.update(filter(None, [ctypes.util.find_library("nvinfer")]))
    if others := sorted(found - {_file_name("nvinfer")}):
        reason += f". Other versions are installed: {', '.join(others)}"
    cuda = f"-cu{cuda_version.partition('.')[0]}" if cuda_version else ""
    packages = f'"tensorrt{cuda}=={_TENSORRT}.*" "onnxruntime-gpu[cuda,cudnn]"'
    return Unavailable(reason, f"Run: pip install {packages}")


def _file_name(name: str, version: str = "") -> str:
    version = version or str(_TENSORRT)
    return f"{name}_{version}.dll" if sys.platform == "win32" else f"lib{name}.so.{version}"
