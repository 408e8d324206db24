"""Facts about the machine and the process, for reports and for staying within memory."""

import platform
import sys

import numpy as np
import psutil

import ortkit
from ortkit import runtime
from ortkit._util.machine import memory_limit, proc_field, processor_name, usable_cores


def describe_environment() -> dict[str, object]:
    return {
        "ortkit": ortkit.__version__,
        "onnxruntime": runtime.load().__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": processor_name(),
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
        peak = 1024 * int(proc_field("/proc/self/status", "VmHWM").removesuffix("kB") or 0)
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(peak) or rss_bytes()


def free_memory_bytes() -> int:
    """What this process can still take, from the machine and from its container."""
    within_limit = (memory_limit() or sys.maxsize) - rss_bytes()
    return max(0, min(int(psutil.virtual_memory().available), within_limit))
