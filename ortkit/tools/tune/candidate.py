"""Candidates as the search sees them: loaded in workers, and timed in turn with each other."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import TypeVar

from ortkit._util.workers import TaskFailed, WorkerProcesses
from ortkit.bench import stats
from ortkit.measure.race import Question, Race
from ortkit.options import Options
from ortkit.report.formats.tune import Timings
from ortkit.timing.ratio import CONFIDENCE, FEWEST_ROUNDS, Ratio
from ortkit.timing.rounds import Round
from ortkit.tools.tune import worker_tasks
from ortkit.tools.tune.goal import Goal
from ortkit.tools.tune.worker_tasks import Reference

_T = TypeVar("_T")

# A step has hung after this share of the budget, and a round after so many times its usual time.
_TIMEOUT_SHARE, _SHORTEST_TIMEOUT, _ROUND_TIMEOUT_FACTOR = 0.25, 3.0, 20
_LOAD_TIMEOUT_FACTOR = 2  # a load always gets so many times what the default's took
_ROUND_SHARE, _LONGEST_ROUND_SECONDS = 1 / 600, 0.5
_CALLS_EACH = 3  # callers start together and end one by one, which a short round would magnify
_MOST_CALLS = 20_000
_MOST_FITTINGS = 4

_MOST_RESTARTS = 3
_WORTHWHILE = 0.97  # two processes with the same Options can differ by nearly as much
# Its confidence is low, because the winner is confirmed afterwards.
_SCREENING = Question(_WORTHWHILE, 0.8, FEWEST_ROUNDS, most_rounds=40, drops_losers=True)
# It takes all its rounds, since a race that stops at the first good result overstates the gain.
_CONFIRMING = Question(fewest_rounds=40, most_rounds=40)
_MUCH_NEARER = 1.25  # a p99 is too noisy for a smaller gap to mean anything


@dataclass
class SearchContext:
    """What all candidates share."""

    goal: Goal
    reference: Reference
    workers: WorkerProcesses
    deadline: float

    @property
    def timeout(self) -> float:
        return max(_TIMEOUT_SHARE * self.goal.budget_s, _SHORTEST_TIMEOUT)

    def round_size(self, *sides: "LoadedCandidate") -> int:
        """The requests in a round, which the slowest side decides."""
        seconds = min(_ROUND_SHARE * self.goal.budget_s, _LONGEST_ROUND_SECONDS)
        by_the_clock = int(seconds / max(side.seconds_per_request for side in sides))
        fewest = _CALLS_EACH * max(side.callers for side in sides)
        return self.whole_periods(max(min(by_the_clock, _MOST_CALLS), fewest))

    def whole_periods(self, count: int) -> int:
        return -(-count // self.reference.period) * self.reference.period


class LoadedCandidate:
    """Each method raises TaskFailed on an error, a crash, a hang or the end of the budget."""

    def __init__(self, context: SearchContext, options: Options, callers: int) -> None:
        self._context, self.options, self.callers = context, options, callers
        self.unapplied: Mapping[str, str] = {}
        self.solo_reason: str | None = None
        self.has_failed = False
        """Running out of time is not a failure of its own."""
        self.seconds_per_request = self.seconds_to_start = 0.0
        self._counted: list[Round] = []
        self._reported: tuple[list[Round], int] | None = None  # with the callers that they had

    @property
    def timings(self) -> Timings | None:
        """From all its timed rounds, or from its warm-up if it has none."""
        return summarize(*self._reported) if self._reported else None

    def start(self) -> None:
        """Get ready to be timed, for Options that are known to work."""
        self.has_failed = False
        self.load()
        self.check(with_variations=False)
        self.probe()
        self.warm_up()

    def load(self) -> None:
        """Afterwards, `options` is what took effect."""
        context = self._context
        self._began, self._worker = monotonic(), context.workers.take()
        task = partial(worker_tasks.load, context.reference, self.options, self.callers)
        timeout = max(context.timeout, _LOAD_TIMEOUT_FACTOR * context.reference.load_seconds)
        # A first load may have to fuse or compile the model, which is slow but no hang.
        self.options, self.unapplied = self._call(task, "loading the model", timeout, compiles=True)

    def check(self, *, with_variations: bool) -> None:
        task = partial(
            worker_tasks.check, self._context.goal.standard, with_variations=with_variations
        )
        # Some providers compile on the first run of each shape, and not at load.
        self._call(task, "running the model", compiles=True)

    def probe(self) -> float:
        """Time one request for each caller, as a first estimate. Returns the milliseconds taken."""
        return self._time(0, self._context.whole_periods(self.callers)).wall_ms

    def warm_up(self) -> None:
        """Run an uncounted round. Under a limit on p99, run a few, to fit the callers to it."""
        goal, most = self._context.goal, self.callers
        for attempt in range(_MOST_FITTINGS + 1):
            round_ = self._time(0, self._context.round_size(self))
            if not goal.may_reduce_callers or attempt == _MOST_FITTINGS:
                break
            fitting = min(goal.fitting_callers(summarize([round_], self.callers)), most)
            # A pool verifies merged runs in its first round, so the first fit may be too low.
            if fitting == self.callers or (fitting > self.callers and attempt > 1):
                break
            self.callers = fitting
        self.seconds_to_start = monotonic() - self._began

    def set_callers(self, callers: int) -> None:
        """Also forgets its rounds, which had another number of callers."""
        self.callers, self._counted = callers, []

    def run_round(self, number: int, count: int) -> Round:
        self._counted.append(self._time(number * count, count))
        self._reported = self._counted, self.callers
        return self._counted[-1]

    def close(self) -> None:
        """Frees the model's memory, and the worker for another candidate."""
        with suppress(TaskFailed):
            if self._worker.alive:
                self._call(worker_tasks.unload, "closing the model")
            self._context.workers.give_back(self._worker)

    def _time(self, first: int, count: int) -> Round:
        expected = _ROUND_TIMEOUT_FACTOR * count * self.seconds_per_request
        timeout = max(expected, _SHORTEST_TIMEOUT) if expected else 0
        task = partial(worker_tasks.time_round, first, count, self.callers)
        round_, self.solo_reason = self._call(task, "being timed", timeout)
        self.seconds_per_request = max(round_.wall_ms_per_call / 1000, 1e-9)
        self._reported = [round_], self.callers
        return round_

    def _call(
        self, task: Callable[[], _T], stage: str, timeout: float = 0, *, compiles: bool = False
    ) -> _T:
        usual, deadline = self._context.timeout, self._context.deadline
        try:
            return self._worker.call(
                task, stage, timeout or usual, deadline, extension=usual * compiles
            )
        except TaskFailed as failure:
            self.has_failed = failure.status != "unfinished"
            raise


def summarize(rounds: Sequence[Round], callers: int) -> Timings:
    result = stats.summarize("tune", case="", path="", items=1, rounds=rounds)
    return Timings(
        callers=callers,
        iterations=result.iterations,
        p50_ms=result.p50_ms,
        p99_ms=result.p99_ms,
        requests_per_s=result.items_per_s,
    )


class PairedTiming:
    def __init__(
        self, context: SearchContext, baseline: LoadedCandidate, candidate: LoadedCandidate
    ) -> None:
        self._context, self._sides = context, (baseline, candidate)
        self._race = self._start_race()
        self._began, self._seconds_lost = monotonic(), 0.0
        self._restarts_left = _MOST_RESTARTS if context.goal.may_reduce_callers else 0

    @property
    def rounds(self) -> int:
        return self._race.rounds

    def screen(self, until: float, *, favoured: bool = False) -> bool:
        """Whether the candidate is better, stopping as soon as that is clear.

        A `favoured` candidate wins unless it is shown to be worse.
        """
        question = replace(_SCREENING, bar=1) if favoured else _SCREENING
        while self._next_round(question, until):
            # One slow call can put a side over the limit, so go on if the limit and speed disagree.
            if self._race.is_settled(question):
                wins = self.ratio().value < question.bar
                if self._by_limit(otherwise=wins) == wins:
                    return wins
        ratio = self.ratio(question.confidence)
        is_better = ratio.value < question.bar and (ratio.high or 1) < 1
        return self._by_limit(otherwise=favoured or is_better)

    def confirm(self, until: float) -> bool:
        """Whether the candidate is better, in a fresh test."""
        try:
            while self._next_round(_CONFIRMING, until):
                pass
        except TaskFailed as failure:
            if failure.status != "unfinished" or self.rounds < FEWEST_ROUNDS:
                raise
        return self._by_limit(otherwise=self.ratio().verdict == "faster")

    def ratio(self, confidence: float = CONFIDENCE) -> Ratio:
        return self._race.ratios(confidence)[0]

    def timings(self) -> list[Timings]:
        """The baseline's and the candidate's."""
        return [*map(summarize, self._race.by_side(), (side.callers for side in self._sides))]

    def _start_race(self) -> Race[Round]:
        context, count = self._context, self._context.round_size(*self._sides)
        cost = partial(context.goal.cost, one_shape=context.reference.period == 1)
        sides = [partial(side.run_round, count=count) for side in self._sides]
        return Race(sides, lambda round_: [cost(round_)])

    def _next_round(self, question: Question, until: float) -> bool:
        """Runs one more round, unless the race is spent."""
        deadline, race = self._context.deadline, self._race
        may_restart = self._restarts_left > 0 and any(side.callers > 1 for side in self._sides)
        # Time is reserved for a restart, which even the last round may cause.
        reserved = FEWEST_ROUNDS * race.longest_round_s * may_restart
        if race.is_spent(question, min(until + self._seconds_lost, deadline - reserved)):
            return False
        race.run_round()
        if may_restart and race.has_time(deadline, FEWEST_ROUNDS):
            self._restart_with_fewer_callers()
        return True

    def _restart_with_fewer_callers(self) -> None:
        """Only if a side is over the limit on p99, which fewer callers may cure."""
        goal = self._context.goal
        over_limit = [
            (side, timings)
            for side, timings in zip(self._sides, self.timings(), strict=True)
            if side.callers > 1 and not goal.allows(timings)
        ]
        for side, timings in over_limit:
            # Keep at least half, in case a stall of the machine caused the high p99.
            side.set_callers(max(goal.fitting_callers(timings), side.callers // 2))
        if over_limit:
            self._race = self._start_race()
            self._restarts_left -= 1
            self._seconds_lost = monotonic() - self._began

    def _by_limit(self, *, otherwise: bool) -> bool:
        """Whether the candidate wins, where the limit on p99 decides that."""
        baseline, candidate = self.timings()
        allowed = [self._context.goal.allows(side) for side in (baseline, candidate)]
        low, high = sorted((baseline.p99_ms, candidate.p99_ms))
        if all(allowed) or not (any(allowed) or high > _MUCH_NEARER * low):
            return otherwise
        return candidate.p99_ms < baseline.p99_ms
