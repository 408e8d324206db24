"""Running a model without and with the profiler, in turn, and noting when each timed run was."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ortkit.runtime.profiler import Clock
from ortkit.timing import rounds as timing
from ortkit.tools.profile.timeline import Interval

_LONGEST_WAKE_UP_MS = 50  # a run that takes longer does not notice that its threads had slept


class SpanPair(NamedTuple):
    """The runs of one round."""

    plain: Sequence[Interval]
    profiled: Sequence[Interval]


class PairedRuns:
    def __init__(self, plain: timing.Call, profiled: timing.Call, clock: Clock) -> None:
        self.rounds: list[SpanPair] = []
        """The finished rounds, which are kept if a later run fails."""
        self._calls = (plain, profiled)
        self._clock = clock
        self._spans: tuple[list[Interval], list[Interval]] = ([], [])
        self._last_side = 0

    def run(
        self, iterations: int | None, warmup: int | None, progress: Callable[[float], None]
    ) -> None:
        def keep(done: float, rounds: list[list[timing.Round]]) -> None:
            size = len(rounds[0][-1].samples_ms)
            self.rounds.append(SpanPair(*(spans[-size:] for spans in self._spans)))
            progress(done)

        sides = [partial(self._run, side, wake_up=warmup != 0) for side in (0, 1)]
        timing.time_in_turn(sides, iterations=iterations, warmup=warmup, on_round=keep)

    def _run(self, side: int, *, wake_up: bool) -> None:
        call, spans = self._calls[side], self._spans[side]
        if side != self._last_side and spans:
            timing.settle()
            if wake_up and spans[-1].ms < _LONGEST_WAKE_UP_MS:
                call()
        self._last_side = side
        start = self._clock()
        call()
        spans.append(Interval(start, self._clock()))
