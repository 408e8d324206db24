"""How much of the machine this process may really use."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")
_UNLIMITED_MEMORY = 1 << 60  # cgroup v1 spells "no limit" as a huge number


def usable_cores() -> int:
    """Physical cores within the affinity mask, capped by the container's CPU quota."""
    quota = cpu_quota()
    cores = _physical_cores()
    # Rounding up would get the extra thread throttled, which stalls all of them.
    return cores if quota is None else max(1, min(cores, int(quota)))


def cpu_quota() -> float | None:
    """The tightest cgroup CPU quota, in cores."""
    quotas = []
    for group in _cgroups("cpu"):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """The tightest cgroup memory limit, in bytes. Beyond memory.high a process is stalled."""
    limits = (
        int(word)
        for group in _cgroups("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for word in _words(group / name)
        if word.isdigit()
    )
    return min((limit for limit in limits if limit < _UNLIMITED_MEMORY), default=None)


def processor_name() -> str:
    return proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()


def proc_field(path: str, name: str) -> str:
    """A field of one of Linux's "name: value" files, or "" if there is none."""
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return ""
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")


def _physical_cores() -> int:
    # Hyper-threads share a core's arithmetic units, so a thread on each gains nothing.
    if sys.platform == "linux":
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        allowed = os.sched_getaffinity(0)
        return len({tuple(_words(_ROOT / topology.format(cpu))) or cpu for cpu in allowed})
    import psutil

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
    return min(cores, len(affinity())) if affinity else cores


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, whose limits all apply."""
    for line in _text(_ROOT / "proc/self/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            for root, mount in _mounts(controller if controllers else None):
                # A container's mount may show only its own part of the hierarchy.
                group = Path(path).relative_to(root if Path(path).is_relative_to(root) else "/")
                for folder in (group, *group.parents):
                    yield mount / folder


def _mounts(controller: str | None) -> list[tuple[str, Path]]:
    """Each mount of a v1 controller, or for None of v2: the group that it shows, and where."""
    mounts = []
    for line in _text(_ROOT / "proc/self/mountinfo").split("\n"):
        mount, _, system = line.partition(" - cgroup " if controller else " - cgroup2 ")
        if system and (controller is None or controller in system.split(" ")[-1].split(",")):
            root, place = map(_unescape, mount.split(" ")[3:5])
            mounts.append((root, _ROOT / place.lstrip("/")))
    if mounts:
        return mounts
    usual = _ROOT / "sys/fs/cgroup"  # some sandboxes list no mounts
    if controller is None:
        return [("/", usual)]
    return [("/", folder) for folder in usual.glob("*") if controller in folder.name.split(",")]


def _unescape(path: str) -> str:
    """The kernel writes a space in a mount's path as \\040."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
