"""The time and the memory of a default run: sharing them out, and projecting a case's cost."""

import math
import sys
from collections.abc import Callable
from time import perf_counter

import psutil

from ortkit._util.machine import memory_limit, proc_field
from ortkit._util.text import format_bytes
from ortkit.timing.rounds import FEWEST_SAMPLES

_RUN_SECONDS = 50  # for each shape, which leaves some of a minute for starting and for overruns
_FEWEST_SCENARIO_SECONDS, _MOST_SCENARIO_SECONDS = 3, 60
_DEFAULT_SHARE_OF_MEMORY = 0.5
# Less growth than this tells little: it may be a fixed cost, or hidden by reuse of freed memory.
_MEASURABLE_BYTES = 64 << 20
_SLOWEST_PROBE_SECONDS = 1
_PROBE_GROWTH = 4


class Clock:
    """Gives each scenario an equal part of the time that is left, so later ones get any savings."""

    def __init__(self) -> None:
        self._started = perf_counter()
        self._end, self._left = math.inf, 1

    def share_among(self, scenarios: int, shapes: int) -> None:
        """Until this is called, there is no deadline."""
        self._end, self._left = self._started + _RUN_SECONDS * shapes, scenarios * shapes

    def next_deadline(self) -> float:
        now, left = perf_counter(), max(1, self._left)
        self._left -= 1
        return now + max(_FEWEST_SCENARIO_SECONDS, (self._end - now) / left)


class Budget:
    """Says whether a number of items is affordable, taking cost to grow in step with it.

    `run` runs the model on that many items. It is only asked for sizes that are safe to try.
    """

    def __init__(
        self, run: Callable[[int], object], items: int, first_run_ms: float, workers: int = 1
    ) -> None:
        self._run, self._workers, self._first_items = run, workers, items
        # The latest probe, and how far all of them have grown the memory.
        self._probe_items, self._probe_seconds, self._grown_bytes = items, first_run_ms / 1000, 0
        # The best seen, since some providers compile in the first run of each new shape.
        self._seconds_per_item = self._probe_seconds / items
        self._repeated = False

    def excess_time(
        self, items_per_round: int, callers: int = 1, deadline: float = math.inf
    ) -> str | None:
        """Why cases that add up to so many items take too long to run unasked, if they do."""
        calls = 1 + callers + max(FEWEST_SAMPLES, callers)  # a trial, the warm-up, the samples
        items = items_per_round * calls
        allowed = min(_MOST_SCENARIO_SECONDS, deadline - perf_counter())
        if items * self._seconds_per_item > allowed and not self._repeated:
            self._measure(self._probe_items)  # so far every run has been a first one
            self._repeated = True
        if (seconds := items * self._seconds_per_item) <= allowed:
            return None
        duration = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"
        return f"it would take about {duration}"

    def excess_memory(self, items: int, *, asked_for: bool) -> str | None:
        """Why a call with so many items needs too much memory, if it does."""
        limit = free_memory_bytes() * (1 if asked_for else _DEFAULT_SHARE_OF_MEMORY)
        if self._probe_items == self._first_items < items:
            self._measure(min(items, 2 * self._first_items))
        while self._in_doubt(items, limit):
            self._measure(min(items, _PROBE_GROWTH * self._probe_items))
        if self._bytes(items) <= limit:
            return None
        return (
            f"{items:,} items per call would need about {format_bytes(self._bytes(items))} of "
            f"memory, and {format_bytes(free_memory_bytes())} is free"
        )

    def _bytes(self, items: int, unseen: int = 0) -> float:
        added = max(1, self._probe_items - self._first_items)
        return (self._grown_bytes + unseen) / added * items * self._workers

    def _in_doubt(self, items: int, limit: float) -> bool:
        """Whether a larger probe could change the answer, and is cheap enough to run."""
        return (
            self._probe_items < items
            and self._grown_bytes < _MEASURABLE_BYTES
            and self._probe_seconds < _SLOWEST_PROBE_SECONDS
            and self._bytes(items, unseen=_MEASURABLE_BYTES) > limit
        )

    def _measure(self, items: int) -> None:
        rss, peak, start = rss_bytes(), peak_rss_bytes(), perf_counter()
        self._run(items)
        seconds = perf_counter() - start
        # An arena keeps what the run took. Without one, only a new peak shows it.
        reached = peak_rss_bytes() if peak_rss_bytes() > peak else rss_bytes()
        self._probe_items, self._probe_seconds = items, seconds
        self._grown_bytes += max(0, reached - rss)
        self._seconds_per_item = min(self._seconds_per_item, seconds / items)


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
