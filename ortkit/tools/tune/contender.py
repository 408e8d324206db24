"""A candidate as the search sees it: Options that are loaded in a worker, ready to be timed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import TypeVar

import numpy as np

from ortkit.options import Options
from ortkit.report.formats.tune import Timings
from ortkit.timing.rounds import Round
from ortkit.tools.tune import worker_tasks
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.reference import ReferenceData
from ortkit.tools.tune.worker import CandidateFailed, WorkerProcesses

_T = TypeVar("_T")

# Something hangs when it takes this share of the budget, or a round so many times what it should.
_PATIENT_SHARE, _LEAST_PATIENCE_SECONDS, _ROUND_PATIENCE = 0.25, 3.0, 20
_ROUND_SHARE, _LONGEST_ROUND_SECONDS = 1 / 600, 0.5
_CALLS_EACH = 3  # callers start together and end one by one, which a short round would magnify
_FEWEST_CALLS, _MOST_CALLS = 3, 20_000
_MOST_FITTINGS = 4


@dataclass
class Track:
    """What all contenders share."""

    goal: Goal
    reference: ReferenceData
    crew: WorkerProcesses
    deadline: float

    @property
    def patience(self) -> float:
        return max(_PATIENT_SHARE * self.goal.budget_s, _LEAST_PATIENCE_SECONDS)

    def round_size(self, seconds_per_request: float, callers: int) -> int:
        seconds = min(_ROUND_SHARE * self.goal.budget_s, _LONGEST_ROUND_SECONDS)
        by_the_clock = min(int(seconds / seconds_per_request), _MOST_CALLS)
        return self.whole_periods(max(by_the_clock, _FEWEST_CALLS, _CALLS_EACH * callers))

    def whole_periods(self, count: int) -> int:
        return -(-count // self.reference.period) * self.reference.period


class Contender:
    """Each method raises CandidateFailed on an error, a crash, a hang or the end of the budget."""

    def __init__(self, track: Track, options: Options, callers: int) -> None:
        self.options, self.callers = options, callers
        self.unapplied: Mapping[str, str] = {}
        self._rounds: list[Round] = []
        self._latest: list[Round] = []
        self.seconds_per_request = 0.0
        self.seconds_to_start = 0.0
        self._track = track
        self._began = monotonic()
        self._worker = track.crew.take()

    @property
    def timings(self) -> Timings | None:
        """Over all its races or, before any, from its warm-up."""
        rounds = self._rounds or self._latest
        return summarize(rounds, self.callers) if rounds else None

    def start(self) -> None:
        """All the steps before a race, for Options that are known to be fit."""
        self.load()
        self.check(with_variations=False)
        self.try_pace()
        self.warm_up()

    def load(self) -> None:
        """Afterwards, `options` is what took effect."""
        work = partial(worker_tasks.load, self._track.reference, self.options, self.callers)
        self.options, self.unapplied = self._call(work, "loading the model")

    def check(self, *, with_variations: bool) -> None:
        tolerance = self._track.goal.allowed_error
        work = partial(worker_tasks.check, tolerance, with_variations=with_variations)
        self._call(work, "running the model")

    def try_pace(self) -> None:
        """One request for each caller, which is enough to tell a hopeless candidate."""
        self._time(0, self._track.whole_periods(self.callers))

    def warm_up(self) -> None:
        """One round that does not count. Under a limit on p99, a few that fit the callers to it."""
        goal, most = self._track.goal, self.callers
        for attempt in range(_MOST_FITTINGS + 1):
            round_ = self._time(0, self._track.round_size(self.seconds_per_request, self.callers))
            if not goal.may_shed_callers or attempt == _MOST_FITTINGS:
                break
            fitting = min(goal.fitting_callers(summarize([round_], self.callers)), most)
            # A pool's first round is slow, as it checks each merged run, so that may shed too many.
            if fitting == self.callers or (fitting > self.callers and attempt > 1):
                break
            self.callers = fitting
        self.seconds_to_start = monotonic() - self._began

    def shed_to(self, callers: int) -> None:
        """Its rounds so far say nothing of the new number."""
        self.callers, self._rounds, self._latest = callers, [], []

    def why_not_merging(self) -> str | None:
        return self._call(worker_tasks.why_not_merging, "running the model")

    def run_round(self, number: int, count: int) -> Round:
        self._rounds.append(self._time(number * count, count))
        return self._rounds[-1]

    def leave(self) -> None:
        """Frees the model's memory, and the worker for another candidate."""
        with suppress(CandidateFailed):
            if self._worker.alive:
                self._call(worker_tasks.unload, "closing the model")
            self._track.crew.give_back(self._worker)

    def _time(self, first: int, count: int) -> Round:
        expected = _ROUND_PATIENCE * count * self.seconds_per_request
        patience = max(expected, _LEAST_PATIENCE_SECONDS) if expected else None
        work = partial(worker_tasks.time_round, first, count, self.callers)
        round_ = self._call(work, "being timed", patience)
        self.seconds_per_request = max(round_.wall_ms / 1000 / count, 1e-9)
        self._latest = [round_]
        return round_

    def _call(self, work: Callable[[], _T], stage: str, patience: float | None = None) -> _T:
        track = self._track
        return self._worker.call(work, stage, patience or track.patience, track.deadline)


def summarize(rounds: Sequence[Round], callers: int) -> Timings:
    samples = [sample for round_ in rounds for sample in round_.samples_ms]
    p50, p99 = np.percentile(samples, (50, 99))
    seconds = sum(round_.wall_ms for round_ in rounds) / 1000
    return Timings(
        callers=callers,
        iterations=len(samples),
        p50_ms=float(p50),
        p99_ms=float(p99),
        requests_per_s=len(samples) / max(seconds, 1e-9),
    )
