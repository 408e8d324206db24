"""Timing a candidate in turn with a baseline, until it is clear which one is better."""

from functools import partial
from time import monotonic

from ortkit._util.workers import TaskFailed
from ortkit.report.formats.tune import Timings
from ortkit.timing.alternation import Alternation
from ortkit.timing.ratio import CONFIDENCE, FEWEST_ROUNDS, Ratio, paired_ratio
from ortkit.timing.rounds import Round
from ortkit.tools.tune.candidate import LoadedCandidate, SearchContext, summarize

_MOST_ROUNDS, _MOST_RESTARTS = 40, 3
_ROUND_MARGIN = 0.5  # a round can be longer than any before it
_WORTHWHILE = 0.97  # two processes with the same Options can differ by nearly as much
_SEARCH_CONFIDENCE = 0.8  # low, because the winner is confirmed afterwards
_CLEAR_LOSS_AFTER = {1: 1.5, 2: 1.15}  # the ratio that loses after so many rounds
_MUCH_NEARER = 1.25  # a p99 is too noisy for a smaller gap to mean anything


class BaselineFailed(Exception):
    """The baseline failed while it was timed, which says nothing about the candidate."""

    def __init__(self, failure: TaskFailed) -> None:
        super().__init__(str(failure))
        self.failure = failure


class PairedTiming:
    def __init__(
        self, context: SearchContext, baseline: LoadedCandidate, candidate: LoadedCandidate
    ) -> None:
        self._context, self._sides = context, (baseline, candidate)
        self._timings = self._start_rounds()
        self._began, self._longest_round, self._seconds_lost = monotonic(), 0.0, 0.0
        self._restarts_left = _MOST_RESTARTS if context.goal.may_reduce_callers else 0

    @property
    def rounds(self) -> int:
        return self._timings.rounds

    def screen(self, until: float, *, favoured: bool = False) -> bool:
        """Whether the candidate is better, stopping as soon as that is clear.

        A `favoured` candidate wins unless it is shown to be worse.
        """
        bar = 1 if favoured else _WORTHWHILE
        while self._next_round(until):
            if self.rounds and (wins := self._early_result(bar)) is not None:
                return wins
        ratio = self.ratio(_SEARCH_CONFIDENCE)
        return self._by_limit(otherwise=favoured or (ratio.value < bar and _is_below(ratio, 1)))

    def confirm(self, until: float) -> bool:
        """Whether the candidate is better, without the bias that stopping early brings."""
        try:
            while self._next_round(until):
                pass
        except TaskFailed as failure:
            if failure.status != "unfinished" or self.rounds < FEWEST_ROUNDS:
                raise
        return self._by_limit(otherwise=self.ratio().verdict == "faster")

    def ratio(self, confidence: float = CONFIDENCE) -> Ratio:
        cost = partial(self._context.goal.cost, one_shape=self._context.reference.period == 1)
        baseline, candidate = ([*map(cost, rounds)] for rounds in self._timings.by_side())
        return paired_ratio(baseline, candidate, confidence)

    def timings(self) -> list[Timings]:
        """The baseline's and the candidate's."""
        return [*map(summarize, self._timings.by_side(), (side.callers for side in self._sides))]

    def _start_rounds(self) -> Alternation[Round]:
        count = self._context.round_size(*self._sides)
        return Alternation(partial(self._time_side, side, count) for side in (0, 1))

    def _time_side(self, side: int, count: int, number: int) -> Round:
        try:
            return self._sides[side].run_round(number, count)
        except TaskFailed as failure:
            if side == 0 and failure.status != "unfinished":
                raise BaselineFailed(failure) from None
            raise

    def _next_round(self, until: float) -> bool:
        """Run one more round, unless there are enough and it would end too late."""
        if self.rounds >= _MOST_ROUNDS or (self.rounds >= FEWEST_ROUNDS and self._is_late(until)):
            return False
        start = monotonic()
        self._timings.run_round()
        self._longest_round = max(self._longest_round, monotonic() - start)
        if self._may_restart and self._has_time(FEWEST_ROUNDS, self._context.deadline):
            self._restart_with_fewer_callers()
        return True

    @property
    def _may_restart(self) -> bool:
        return self._restarts_left > 0 and any(side.callers > 1 for side in self._sides)

    def _is_late(self, until: float) -> bool:
        """Time is reserved for a restart, which even the last round may cause."""
        if self._may_restart and not self._has_time(1 + FEWEST_ROUNDS, self._context.deadline):
            return True
        return not self._has_time(1, min(until + self._seconds_lost, self._context.deadline))

    def _has_time(self, rounds: int, until: float) -> bool:
        return monotonic() + (rounds + _ROUND_MARGIN) * self._longest_round <= until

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
            self._timings = self._start_rounds()
            self._restarts_left -= 1
            self._seconds_lost = monotonic() - self._began

    def _early_result(self, bar: float) -> bool | None:
        ratio = self.ratio(_SEARCH_CONFIDENCE)
        is_far_slower = ratio.value > _CLEAR_LOSS_AFTER.get(self.rounds, float("inf"))
        if is_far_slower or (ratio.low is not None and ratio.low > bar):
            wins = False
        elif _is_below(ratio, bar):
            wins = True
        else:
            return None
        # One slow call can put a side over the limit, so go on if the limit and the speed disagree.
        return wins if self._by_limit(otherwise=wins) == wins else None

    def _by_limit(self, *, otherwise: bool) -> bool:
        """Whether the candidate wins, where the limit on p99 decides that."""
        baseline, candidate = self.timings()
        allowed = [self._context.goal.allows(side) for side in (baseline, candidate)]
        low, high = sorted((baseline.p99_ms, candidate.p99_ms))
        if all(allowed) or not (any(allowed) or high > _MUCH_NEARER * low):
            return otherwise
        return candidate.p99_ms < baseline.p99_ms


def _is_below(ratio: Ratio, bound: float) -> bool:
    return ratio.high is not None and ratio.high < bound
