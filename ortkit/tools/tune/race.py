"""Two contenders timed in turn, and when enough is known to choose between them."""

from time import monotonic

from ortkit.report.formats.tune import Timings
from ortkit.timing.ratio import CONFIDENCE, FEWEST_ROUNDS, Ratio, paired_ratio
from ortkit.timing.rounds import Round
from ortkit.tools.tune.contender import Contender, Track, summarize
from ortkit.tools.tune.worker import CandidateFailed

_MOST_ROUNDS, _MOST_RESTARTS = 40, 3
_LAP_MARGIN = 0.5  # a lap can be longer than any before it
_WORTHWHILE = 0.97  # two processes with the same Options can differ by nearly as much
# A slip in the search costs little, as the confirmation has the last word.
_SEARCH_CONFIDENCE = 0.8
_HOPELESS_AFTER = {1: 1.5, 2: 1.15}
_MUCH_NEARER = 1.25  # a p99 is too noisy for a smaller gap to mean anything


class HolderLost(Exception):
    """The best so far failed, through no fault of its challenger."""

    def __init__(self, unfit: CandidateFailed) -> None:
        super().__init__(str(unfit))
        self.unfit = unfit


class Race:
    def __init__(self, track: Track, holder: Contender, challenger: Contender) -> None:
        self._track, self._sides = track, (holder, challenger)
        self._rounds: tuple[list[Round], list[Round]] = ([], [])
        self._count = self._round_size()
        self._began, self._longest_lap, self._seconds_lost = monotonic(), 0.0, 0.0
        self._restarts_left = _MOST_RESTARTS if track.goal.may_shed_callers else 0

    @property
    def rounds(self) -> int:
        return len(self._rounds[1])

    def screen(self, until: float, *, favoured: bool = False) -> bool:
        """Whether the challenger is better, from as few rounds as will tell.

        One that is `favoured` wins unless it is shown to be worse.
        """
        bar = 1 if favoured else _WORTHWHILE
        while self._lap(until):
            if self.rounds and (wins := self._early_result(bar)) is not None:
                return wins
        ratio = self.ratio(_SEARCH_CONFIDENCE)
        return self._by_limit(otherwise=favoured or (ratio.value < bar and _is_below(ratio, 1)))

    def confirm(self, until: float) -> bool:
        """The same, from a number of rounds that does not depend on how they turn out."""
        try:
            while self._lap(until):
                pass
        except CandidateFailed as unfit:
            if unfit.status != "unfinished" or self.rounds < FEWEST_ROUNDS:
                raise
        return self._by_limit(otherwise=self.ratio().verdict == "faster")

    def ratio(self, confidence: float = CONFIDENCE) -> Ratio:
        goal, one_shape = self._track.goal, self._track.reference.period == 1
        holder, challenger = (
            [goal.cost(round_, one_shape=one_shape) for round_ in rounds] for rounds in self._rounds
        )
        return paired_ratio(holder, challenger, confidence)

    def timings(self) -> tuple[Timings, Timings]:
        holder, challenger = map(summarize, self._rounds, (side.callers for side in self._sides))
        return holder, challenger

    def _lap(self, until: float) -> bool:
        """A round for each side, unless there are enough and the next would end too late."""
        if self.rounds >= _MOST_ROUNDS or (self.rounds >= FEWEST_ROUNDS and self._is_late(until)):
            return False
        start = monotonic()
        # Who goes first alternates, so that a drift favours neither.
        taken = {side: self._run_round(side) for side in (self.rounds % 2, 1 - self.rounds % 2)}
        for side, round_ in taken.items():
            self._rounds[side].append(round_)
        self._longest_lap = max(self._longest_lap, monotonic() - start)
        if self._may_restart and self._has_time(FEWEST_ROUNDS, self._track.deadline):
            self._restart_if_crowded()
        return True

    @property
    def _may_restart(self) -> bool:
        return self._restarts_left > 0 and any(side.callers > 1 for side in self._sides)

    def _is_late(self, until: float) -> bool:
        """Time is kept back for a restart, which even the last lap may call for."""
        if self._may_restart and not self._has_time(1 + FEWEST_ROUNDS, self._track.deadline):
            return True
        return not self._has_time(1, min(until + self._seconds_lost, self._track.deadline))

    def _has_time(self, laps: int, until: float) -> bool:
        return monotonic() + (laps + _LAP_MARGIN) * self._longest_lap <= until

    def _restart_if_crowded(self) -> None:
        """A side that is over the limit on p99 may only have too many callers to be within it."""
        goal = self._track.goal
        crowded = [
            (side, timings)
            for side, timings in zip(self._sides, self.timings(), strict=True)
            if side.callers > 1 and not goal.allows(timings)
        ]
        for side, timings in crowded:
            # Half at most: a stall of the machine's is no reason to send nearly all of them away.
            side.shed_to(max(goal.fitting_callers(timings), side.callers // 2))
        if crowded:
            self._rounds, self._count = ([], []), self._round_size()
            self._restarts_left -= 1
            self._seconds_lost = monotonic() - self._began

    def _round_size(self) -> int:
        return self._track.round_size(
            max(side.seconds_per_request for side in self._sides),
            max(side.callers for side in self._sides),
        )

    def _run_round(self, side: int) -> Round:
        try:
            return self._sides[side].run_round(self.rounds, self._count)
        except CandidateFailed as unfit:
            if side == 0 and unfit.status != "unfinished":
                raise HolderLost(unfit) from None
            raise

    def _early_result(self, bar: float) -> bool | None:
        ratio = self.ratio(_SEARCH_CONFIDENCE)
        is_hopeless = ratio.value > _HOPELESS_AFTER.get(self.rounds, float("inf"))
        if is_hopeless or (ratio.low is not None and ratio.low > bar):
            wins = False
        elif _is_below(ratio, bar):
            wins = True
        else:
            return None
        # One slow call can put either side over a limit, so only the whole race may overrule speed.
        return wins if self._by_limit(otherwise=wins) == wins else None

    def _by_limit(self, *, otherwise: bool) -> bool:
        """Whether the challenger wins, where the limit on p99 decides that."""
        holder, challenger = self.timings()
        allowed = [self._track.goal.allows(side) for side in (holder, challenger)]
        low, high = sorted((holder.p99_ms, challenger.p99_ms))
        if all(allowed) or not (any(allowed) or high > _MUCH_NEARER * low):
            return otherwise
        return challenger.p99_ms < holder.p99_ms


def _is_below(ratio: Ratio, bound: float) -> bool:
    return ratio.high is not None and ratio.high < bound
