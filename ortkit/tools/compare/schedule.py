"""How many calls a round has, and when there have been enough rounds."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortkit.timing.ratio import FEWEST_ROUNDS, Ratio
from ortkit.timing.rounds import split_calls
from ortkit.tools.compare.limits import PassCriteria

EARLY_STOP_CONFIDENCE = 0.999
"""High, because testing after every round multiplies the chance of a false result."""

# A machine's speed wanders, so short rounds pair best. But loading should not take all the time.
_SHORTEST_ROUND_MS, _LONGEST_ROUND_MS = 10, 1000
_STEADY_CALLS, _MOST_CALLS = 10, 100  # by each caller in a round
_USUAL_FEWEST_ROUNDS, _ROUNDS_TO_STOP_EARLY, _MOST_ROUNDS = 6, 12, 400
_SHORTEST_SECONDS, _USUAL_SECONDS, _SECONDS_WITH_LIMIT, _LONGEST_SECONDS = 1.5, 10, 30, 60


@dataclass(frozen=True)
class Schedule:
    paces_ms: Sequence[float]
    """The wall time of one call in each case."""
    load_ms: float
    callers: int
    iterations: int | None
    limits: PassCriteria

    def calls(self, number: int) -> list[int]:
        """For each case, the timed calls of each side in the round with this number."""
        if self.iterations is None:
            return [self._waves(pace) * self.callers for pace in self.paces_ms]
        sizes = split_calls(self.iterations, self._rounds_for(self.iterations), self.callers)
        return [sizes[number]] * len(self.paces_ms)

    def done(self, rounds: int, seconds: float, ratios: Sequence[Ratio]) -> float:
        """How much is done, where 1 is all. The ratios are at EARLY_STOP_CONFIDENCE."""
        if self.iterations is not None:
            return rounds / self._rounds_for(self.iterations)
        could_stop = rounds >= _ROUNDS_TO_STOP_EARLY and seconds >= _SHORTEST_SECONDS
        if could_stop and all(map(self._is_conclusive, ratios)):
            share = 1.0
        else:
            allowed = _USUAL_SECONDS if self.limits.fail_above is None else _SECONDS_WITH_LIMIT
            needed = max(rounds / _USUAL_FEWEST_ROUNDS, seconds / _LONGEST_SECONDS)
            spent = max(seconds / allowed, rounds / _MOST_ROUNDS)
            share = min(spent, needed, rounds / FEWEST_ROUNDS, 1)
        return min(share, 0.99) if rounds % 2 else share  # each side goes first equally often

    def _is_conclusive(self, ratio: Ratio) -> bool:
        if self.limits.fail_above is None:
            return ratio.verdict != "inconclusive"
        return not self.limits.is_in_doubt(ratio)

    def _waves(self, pace_ms: float) -> int:
        """The calls that each caller makes in a round."""
        wave_ms = max(pace_ms * self.callers, 1e-6)
        round_ms = max(_SHORTEST_ROUND_MS, self.load_ms / len(self.paces_ms))
        waves = round_ms / wave_ms if self.callers == 1 else max(round_ms / wave_ms, _STEADY_CALLS)
        return max(1, int(min(waves, _LONGEST_ROUND_MS / wave_ms, _MOST_CALLS)))

    def _rounds_for(self, iterations: int) -> int:
        waves = max(1, iterations // self.callers)
        affordable = int(1000 * _USUAL_SECONDS / max(2 * self.load_ms, 1))
        useful = min(waves // _STEADY_CALLS, affordable, _MOST_ROUNDS)
        return min(waves, max(_USUAL_FEWEST_ROUNDS, useful - useful % 2))
