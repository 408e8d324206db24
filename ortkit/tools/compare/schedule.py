"""How many calls a round has."""

from collections.abc import Sequence
from dataclasses import dataclass

from ortkit.timing.rounds import split_calls

# A machine's speed wanders, so short rounds pair best. But loading should not take all the time.
_SHORTEST_ROUND_MS, _LONGEST_ROUND_MS = 10, 1000
_STEADY_CALLS, _MOST_CALLS = 10, 100  # by each caller in a round
_FEWEST_ROUNDS, _MOST_ROUNDS, _MOST_LOADING_MS = 6, 400, 10_000


@dataclass(frozen=True)
class Schedule:
    paces_ms: Sequence[float]
    """The wall time of one call in each case."""
    load_ms: float
    callers: int
    iterations: int | None

    @property
    def rounds(self) -> int | None:
        """Into how many `iterations` are divided. None if the race decides."""
        if self.iterations is None:
            return None
        waves = max(1, self.iterations // self.callers)
        affordable = int(_MOST_LOADING_MS / max(2 * self.load_ms, 1))
        useful = min(waves // _STEADY_CALLS, affordable, _MOST_ROUNDS)
        return min(waves, max(_FEWEST_ROUNDS, useful - useful % 2))

    def calls(self, number: int) -> list[int]:
        """For each case, the timed calls of each side in the round with this number."""
        if self.iterations is None or self.rounds is None:
            return [self._waves(pace) * self.callers for pace in self.paces_ms]
        return [split_calls(self.iterations, self.rounds, self.callers)[number]] * len(
            self.paces_ms
        )

    def _waves(self, pace_ms: float) -> int:
        """The calls that each caller makes in a round."""
        wave_ms = max(pace_ms * self.callers, 1e-6)
        round_ms = max(_SHORTEST_ROUND_MS, self.load_ms / len(self.paces_ms))
        waves = round_ms / wave_ms if self.callers == 1 else max(round_ms / wave_ms, _STEADY_CALLS)
        return max(1, int(min(waves, _LONGEST_ROUND_MS / wave_ms, _MOST_CALLS)))
