"""A session loaded as the Engine loads any other, but with the runtime's profiler on."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any, cast

from ortkit.engine import Engine, open_session
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.runtime.profiler import Clock, Event, NodeCall, ProfiledSession
from ortkit.session import model_of
from ortkit.session.plan import Instruments, NamedRun
from ortkit.tools.profile.timeline import Interval, PieceEvents, Run, whole_runs

CPU = "cpu"


class Recording(Instruments):
    def __init__(self, engine: Engine, model: ModelSource, options: Options, folder: Path) -> None:
        self.open_native = partial(ProfiledSession, folder)
        self._watched: list[list[Event]] = []
        self.clock: Clock = perf_counter_ns
        self.session = open_session(engine, model, options, self)
        self._pieces = cast("list[ProfiledSession]", model_of(self.session).pieces)
        if self._pieces:
            self.clock = self._pieces[0].clock

    def watch(self, run: NamedRun, name: str, op_type: str, provider: str) -> NamedRun:
        events: list[Event] = []
        self._watched.append(events)

        def timed(feeds: dict[str, Any]) -> Mapping[str, Any]:
            start = self.clock()
            results = run(feeds)
            end, thread = self.clock(), threading.get_native_id()
            shapes = tuple(getattr(feed, "shape", ()) for feed in feeds.values())
            size = sum(getattr(result, "nbytes", 0) for result in results.values())
            call = NodeCall(name, 0, op_type, provider, shapes, size)
            events.extend(Event(start, end, thread, each) for each in (call, None))
            return results

        return timed

    def end(self, spans: Sequence[Interval]) -> list[Run]:
        """Stop the profiler, and give those of the runs in `spans` that it recorded whole."""
        watched = [PieceEvents(events) for events in self._watched if events]
        is_cut = len(self._pieces) + len(watched) > 1
        events = [
            PieceEvents(piece.end_profiling(), f"piece {number}" if is_cut else None)
            for number, piece in enumerate(self._pieces, 1)
        ]
        names = {CPU_RUNTIME_NAME: CPU, **model_of(self.session).provider_names}
        return whole_runs(spans, [*events, *watched], names)
