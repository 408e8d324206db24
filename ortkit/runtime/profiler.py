"""Sessions that tell what they do: the time of each node, or the graph that they really run."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from ortkit.errors import RunError
from ortkit.runtime.profile_file import Event, read_events
from ortkit.runtime.session import NativeSession

Clock: TypeAlias = Callable[[], int]

MOST_EVENTS = 1_000_000
"""The runtime's limit for one session, after which it records nothing."""

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"


class ProfiledSession(NativeSession):
    """The runtime opens its file in `folder` at once, and fills it when profiling ends."""

    def __init__(self, folder: Path, model: str | bytes, settings: Any, *others: Any) -> None:
        settings.enable_profiling = True
        settings.profile_file_prefix = str(_new_stem(folder))
        super().__init__(model, settings, *others)

    def _adopt(self, session: Any) -> None:
        super()._adopt(session)
        self._origin_ns: int = session.get_profiling_start_time_ns()
        self.clock = _clock_near(self._origin_ns)
        """The one that events are timed by."""

    def end_profiling(self) -> Iterator[Event]:
        """What was recorded. The runtime may abort if a run is under way."""
        with self.lock, self.guard:
            path = Path(self._open_holder().core.end_profiling())
        if not path.is_file():
            raise RunError(f"The runtime could not write {path}. Set TMPDIR to another folder.")
        return read_events(path, self._origin_ns)


class SavingSession(NativeSession):
    """Saves its optimised graph in `folder`. It is not for timing: some providers then run less.

    The runtime refuses to load if a provider compiles nodes, which it cannot save.
    """

    def __init__(self, folder: Path, model: str | bytes, settings: Any, *others: Any) -> None:
        stem = _new_stem(folder)
        self.graph_file = stem.with_suffix(".onnx")
        settings.optimized_model_filepath = str(self.graph_file)
        settings.add_session_config_entry(_WEIGHTS_FILE, f"{stem.name}.data")  # or 2 GB is the most
        super().__init__(model, settings, *others)


def _new_stem(folder: Path) -> Path:
    return folder / os.urandom(6).hex()


def _clock_near(now_ns: int) -> Clock:
    """C++'s high_resolution_clock is the time of day on Linux, and a counter elsewhere."""
    clocks: list[Clock] = [time.time_ns, time.perf_counter_ns]
    if (raw := getattr(time, "CLOCK_MONOTONIC_RAW", None)) is not None:
        clocks.append(partial(time.clock_gettime_ns, raw))
    return min(clocks, key=lambda clock: abs(clock() - now_ns))
