"""Timing a candidate in turn with a baseline, until it is clear which one is better."""

from dataclasses import replace
from functools import partial
from time import monotonic

from ortkit._util.workers import TaskFailed
from ortkit.measure.race import Question, Race
from ortkit.report.formats.tune import Timings
from ortkit.timing.ratio import CONFIDENCE, FEWEST_ROUNDS, Ratio
from ortkit.timing.rounds import Round
from ortkit.tools.tune.candidate import LoadedCandidate, SearchContext, summarize

_MOST_RESTARTS = 3
_WORTHWHILE = 0.97  # two processes with the same Options can differ by nearly as much
# Its confidence is low, because the winner is confirmed afterwards.
_SCREENING = Question(_WORTHWHILE, 0.8, FEWEST_ROUNDS, most_rounds=40, drops_losers=True)
# It takes all its rounds, since a race that stops at the first good result overstates the gain.
_CONFIRMING = Question(fewest_rounds=40, most_rounds=40)
_MUCH_NEARER = 1.25  # a p99 is too noisy for a smaller gap to mean anything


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
