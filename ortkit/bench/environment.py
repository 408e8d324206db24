"""The memory of this process, for reports and for staying within it."""

import sys

import psutil

from ortkit._util.machine import memory_limit, proc_field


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
