"""A session with the runtime's profiler on, which runs in turn with one that has it off."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any, NamedTuple, cast

from ortkit.bench.settings import Settings
from ortkit.engine import Engine, open_session
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.runtime import CPU_RUNTIME_NAME
from ortkit.runtime.profiler import Clock, Event, NodeCall, ProfiledSession
from ortkit.session import model_of
from ortkit.session.plan import Instruments, NamedRun
from ortkit.timing.rounds import Call, Round, settle, time_in_turn
from ortkit.tools.profile.timeline import Interval, Run, whole_runs

CPU = "cpu"
_LONGEST_WAKE_UP_MS = 50  # a run that takes longer does not notice that its threads had slept


class SpanPair(NamedTuple):
    """The runs of one round."""

    plain: Sequence[Interval]
    profiled: Sequence[Interval]


class Recording(Instruments):
    def __init__(self, engine: Engine, model: ModelSource, options: Options, folder: Path) -> None:
        self.open_native = partial(ProfiledSession, folder)
        self._watched: list[list[Event]] = []
        self.rounds: list[SpanPair] = []
        """The finished rounds, which are kept if a later run fails."""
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

    def run(
        self, plain: Call, profiled: Call, settings: Settings, progress: Callable[[float], None]
    ) -> None:
        spans: dict[Call, list[Interval]] = {plain: [], profiled: []}
        last = plain

        def timed(call: Call) -> None:
            nonlocal last
            if call is not last and spans[call]:
                settle()
                if settings.warmup != 0 and spans[call][-1].ms < _LONGEST_WAKE_UP_MS:
                    call()
            last, start = call, self.clock()
            call()
            spans[call].append(Interval(start, self.clock()))

        def keep(done: float, rounds: list[list[Round]]) -> None:
            size = len(rounds[0][-1].samples_ms)
            self.rounds.append(SpanPair(spans[plain][-size:], spans[profiled][-size:]))
            progress(done)

        sides = [partial(timed, call) for call in spans]
        time_in_turn(sides, iterations=settings.iterations, warmup=settings.warmup, on_round=keep)

    def end(self) -> list[Run]:
        """Stop the profiler, and give those of the rounds' runs that it recorded whole."""
        watched = [(events, None) for events in self._watched if events]
        is_cut = len(self._pieces) + len(watched) > 1
        pieces = [
            (piece.end_profiling(), f"piece {number}" if is_cut else None)
            for number, piece in enumerate(self._pieces, 1)
        ]
        spans = [span for each in self.rounds for span in each.profiled]
        names = {CPU_RUNTIME_NAME: CPU, **model_of(self.session).provider_names}
        return whole_runs(spans, [*pieces, *watched], names)
