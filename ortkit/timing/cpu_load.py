"""How busy other processes kept the machine during a measurement."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ortkit._util.processes import tree_usage

_BUSY_SHARE = 0.2
_FEWEST_CPU_SECONDS = 1  # the system counts in ticks, so less is mostly rounding
_IDLE = ("idle", "iowait")
# The rest of psutil's fields repeat time that is counted in these.
_COUNTED = (*_IDLE, "user", "nice", "system", "irq", "softirq", "steal")


class CpuLoad:
    """The share of this process's CPUs that went to others. Its descendants are not others."""

    def __init__(self) -> None:
        self._total = self._others = 0.0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Add the block to what is measured. No child process should end inside it."""
        total_before, others_before = _cpu_seconds()
        yield
        total, others = _cpu_seconds()
        self._total += total - total_before
        self._others += others - others_before

    def warning(self) -> str | None:
        if self._total < _FEWEST_CPU_SECONDS or self._others < _BUSY_SHARE * self._total:
            return None
        return (
            f"The machine was busy: other processes took {min(self._others / self._total, 1):.0%} "
            "of the CPU during the timings. That favours fewer threads, and the intervals do not "
            "allow for it. Run it again on a quiet machine."
        )


def _cpu_seconds() -> tuple[float, float]:
    """All the time of the CPUs that this process may use, and the part that others used."""
    total = idle = 0.0
    with suppress(OSError, psutil.Error):  # some sandboxes hide the counters
        cpus = psutil.cpu_times(percpu=True)
        affinity = getattr(psutil.Process(), "cpu_affinity", None)  # macOS has none
        # A container may list only its own CPUs, numbered from 0.
        if affinity and max(allowed := affinity()) < len(cpus):
            cpus = [cpus[index] for index in allowed]
        total = sum(getattr(cpu, name, 0) for cpu in cpus for name in _COUNTED)
        idle = sum(getattr(cpu, name, 0) for cpu in cpus for name in _IDLE)
    return total, total - idle - tree_usage(os.getpid())[0]
