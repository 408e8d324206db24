"""Timing one side at a time, under the same conditions for both."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from ortkit.bench.target import Feeds, Target
from ortkit.engine import Engine
from ortkit.errors import ProviderError
from ortkit.report.formats.compare import Measure, Side
from ortkit.timing.rounds import Call, Round, RunRound, warm_up
from ortkit.tools.compare.contender import Contender


@dataclass(frozen=True)
class Entrant:
    """A contender that has been seen to run every case."""

    contender: Contender
    side: Side
    load_ms: float
    requests: Sequence[Sequence[Feeds]]
    """For each case, the feeds that it sends, round and round."""
    paces_ms: Sequence[float]
    solo_reason: str | None


class Lap(NamedTuple):
    """One side's round of one case, and the figure that stands for it."""

    round: Round
    ms: float


@dataclass(frozen=True)
class Track:
    engine: Engine
    run_round: RunRound
    callers: int
    warmup: int | None

    @property
    def measure(self) -> Measure:
        return "latency" if self.callers == 1 else "throughput"

    def enter(
        self, contender: Contender, target: Target, requests: Sequence[Sequence[Feeds]]
    ) -> Entrant:
        calls = (_sending(target, each) for each in requests)
        paces = [warm_up(self.run_round, call, self.warmup or None, self.callers) for call in calls]
        merging = target.pool if contender.options.batching else None
        solo_reason = merging.stats().solo_reason if merging else None
        side = contender.describe(target)
        return Entrant(contender, side, target.load_ms, requests, paces, solo_reason)

    def take_turn(self, entrant: Entrant, counts: Sequence[int]) -> list[Lap]:
        """Loads the side anew, and times so many calls of each case."""
        with entrant.contender.loaded(self.engine, self.callers) as target:
            if target.session.provider != entrant.side.provider:
                raise ProviderError(
                    f"It ran on {entrant.side.provider} at first, and has now fallen back to "
                    f"{target.session.provider}. Name one provider to see why."
                )
            return [
                self._lap(_sending(target, requests), count)
                for requests, count in zip(entrant.requests, counts, strict=True)
            ]

    def _lap(self, call: Call, count: int) -> Lap:
        warm_up(self.run_round, call, self.warmup, self.callers)
        timed = self.run_round(call, count)
        by_latency = self.measure == "latency"
        return Lap(timed, median(timed.samples_ms) if by_latency else timed.wall_ms / count)


def _sending(target: Target, requests: Sequence[Feeds]) -> Call:
    run, waiting = target.run, itertools.cycle(requests)
    return lambda: run(next(waiting))
