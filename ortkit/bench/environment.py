"""Facts about the machine and the process, for reports and for staying within memory."""

import platform
import sys
from pathlib import Path

import numpy as np
import psutil

import ortkit
from ortkit import runtime
from ortkit._machine import memory_limit, usable_cores


def describe_environment() -> dict[str, object]:
    return {
        "ortkit": ortkit.__version__,
        "onnxruntime": runtime.load().__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": _proc_field("/proc/cpuinfo", "model name")
        or platform.processor()
        or platform.machine(),
        "usable_cores": usable_cores(),
        "memory_bytes": min(psutil.virtual_memory().total, memory_limit() or sys.maxsize),
    }


def rss_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_rss_bytes() -> int:
    if sys.platform == "win32":
        peak = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":
        # getrusage would count the peak of whichever process started this one.
        peak = 1024 * int(_proc_field("/proc/self/status", "VmHWM").removesuffix("kB") or 0)
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(peak) or rss_bytes()


def free_memory_bytes() -> int:
    """What this process can still take, from the machine and from its container."""
    within_limit = (memory_limit() or sys.maxsize) - rss_bytes()
    return max(0, min(int(psutil.virtual_memory().available), within_limit))


def _proc_field(path: str, name: str) -> str:
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
