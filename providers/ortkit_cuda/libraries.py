"""Loading CUDA and cuDNN from where pip and PyTorch put them, as the runtime does not look there.

Its own `preload_dlls` prints what is missing instead of returning it.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ortkit.plugin import Unavailable

_WINDOWS = sys.platform == "win32"
_FOLDERS = ("nvidia/*/lib", "nvidia/*/bin", "nvidia/*/bin/*", "torch/lib")
_CUDNN = 9


def preload(major: int, *, needs_cudnn: bool) -> Unavailable | None:
    """Load the libraries of CUDA `major`, so that the runtime finds them loaded. None if all do."""
    # In the order in which they need each other.
    needed = {"cudart": major, "cublasLt": major, "cublas": major}
    if needs_cudnn:
        needed["cudnn"] = _CUDNN
    if not _WINDOWS:
        needed["curand"] = 10
    if major == 12:
        needed["cufft"] = 11
    folders = _folders()
    missing = {
        name: version
        for name, version in needed.items()
        if not load(_file_name(name, version), folders)
    }
    if missing:
        return _explain(missing, major, folders)
    # The runtime opens these when a model needs them.
    for name, version in (("cudnn", _CUDNN), ("nvrtc", major), ("cufft", major - 1)):
        load(_file_name(name, version), folders)
    if _WINDOWS:  # where cuDNN does not look beside itself for its own parts
        for part in {path.name for path in _matches(_file_name("cudnn_*", _CUDNN), folders)}:
            load(part, folders)
    return None


def load(file_name: str, folders: Sequence[Path] = ()) -> bool:
    """Take the copy that is loaded already, or one in `folders`, or the system's."""
    if sys.platform != "win32" and _open(file_name, os.RTLD_NOLOAD):
        return True
    return any(_open(str(path)) for path in (*_matches(file_name, folders), file_name))


def _open(name: str, mode: int = ctypes.DEFAULT_MODE) -> bool:
    try:
        # On Windows, a mode of 0 searches PATH, and the default searches beside a full path.
        ctypes.CDLL(name, mode, winmode=None if Path(name).is_absolute() else 0)
    except OSError:
        return False
    return True


def _explain(missing: dict[str, int], major: int, folders: Sequence[Path]) -> Unavailable:
    import ctypes.util  # slow, and a machine with no GPU imports this module too

    wanted = [_file_name(name, version) for name, version in missing.items()]
    found = {path.name for name in missing for path in _matches(_file_name(name, "*"), folders)}
    found.update(filter(None, map(ctypes.util.find_library, missing)))
    cudnn = f" and cuDNN {_CUDNN}" if "cudnn" in missing else ""
    reason = f"This onnxruntime-gpu needs CUDA {major}{cudnn}, and cannot load {', '.join(wanted)}"
    fix = 'Run: pip install "onnxruntime-gpu[cuda,cudnn]"'
    if others := sorted(found.difference(wanted)):
        reason += f". Other versions are installed: {', '.join(others)}"
        fix += ", or install an onnxruntime-gpu built for those."
    return Unavailable(reason, fix, broken=True)


def _file_name(name: str, version: int | str) -> str:
    return f"{name}64_{version}.dll" if _WINDOWS else f"lib{name}.so.{version}"


def _folders() -> list[Path]:
    # Entries that are not absolute stand for the working folder, which is no place to load from.
    roots = [root for root in map(Path, sys.path) if root.is_absolute()]
    return [folder for root in roots for pattern in _FOLDERS for folder in root.glob(pattern)]


def _matches(pattern: str, folders: Sequence[Path]) -> list[Path]:
    return [path for folder in folders for path in folder.glob(pattern)]
