"""Timing two sides in turn, and the one rule for when there have been enough rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import TypeVar

from ortkit.timing.alternation import Alternation
from ortkit.timing.ratio import CONFIDENCE, FEWEST_ROUNDS, Ratio, paired_ratio, shared_among

_T = TypeVar("_T")

_ROUND_MARGIN = 0.5  # a round can be longer than any before it
# After so many rounds, a ratio this far above the bar needs no interval.
_HOPELESS_AFTER = {1: 1.5, 2: 1.15}


@dataclass(frozen=True)
class Question:
    """What a race has to settle: on which side of `bar` the second time over the first lies."""

    bar: float = 1
    confidence: float = 0.999
    """High, because testing after every round multiplies the chance of a false result."""
    fewest_rounds: int = 12
    most_rounds: int = 400
    widest: float = float("inf")
    """The most that the ends of the reported interval may differ, as a factor."""
    drops_losers: bool = False
    """Whether a second side that is far slower loses at once. Its ratio is then rough."""

    def is_settled(self, strict: Ratio, reported: Ratio, rounds: int) -> bool:
        """`strict` has the interval at this question's confidence."""
        if self.drops_losers and strict.value > _HOPELESS_AFTER.get(rounds, float("inf")):
            return True
        if strict.low is None or strict.high is None:
            return False
        if self.drops_losers and strict.low > self.bar:
            return True
        is_level = self.bar == 1 and strict.verdict == "same"
        is_clear = is_level or strict.low > self.bar or strict.high < self.bar
        return is_clear and rounds >= self.fewest_rounds and self.is_steady(reported)

    def is_steady(self, ratio: Ratio) -> bool:
        return bool(ratio.low and ratio.high and ratio.high <= ratio.low * self.widest)


class Race(Alternation[_T]):
    """Its rounds can be read from another thread at any moment.

    Args:
        sides: For each side, a function from a round's number to its measurement.
        times: The time of each case in a measurement.
    """

    def __init__(
        self, sides: Sequence[Callable[[int], _T]], times: Callable[[_T], Sequence[float]]
    ) -> None:
        super().__init__(sides)
        self._times = times
        self.longest_round_s = 0.0

    def run_round(self) -> None:
        start = monotonic()
        super().run_round()
        self.longest_round_s = max(self.longest_round_s, monotonic() - start)

    def ratios(self, confidence: float = CONFIDENCE) -> list[Ratio]:
        """For each case, the second side's time over the first's. The intervals hold together."""
        first, second = (list(zip(*map(self._times, side), strict=True)) for side in self.by_side())
        each = shared_among(len(first), confidence)
        return [paired_ratio(a, b, each) for a, b in zip(first, second, strict=True)]

    def is_settled(self, question: Question) -> bool:
        pairs = zip(self.ratios(question.confidence), self.ratios(), strict=True)
        return self.rounds > 0 and all(question.is_settled(*each, self.rounds) for each in pairs)

    def has_time(self, until: float, rounds: int = 1) -> bool:
        """Whether so many more rounds would end before `until`, which is by `monotonic`."""
        return monotonic() + (rounds + _ROUND_MARGIN) * self.longest_round_s <= until

    def is_spent(self, question: Question, until: float) -> bool:
        """Whether it has to stop, settled or not. It always gets the rounds for an interval."""
        is_late = self.rounds >= FEWEST_ROUNDS and not self.has_time(until)
        return is_late or self.rounds >= question.most_rounds

    def run(self, question: Question, until: float, on_round: Callable[[], object] = tuple) -> None:
        """Takes rounds until the question is settled, or the race is spent."""
        while not (self.is_settled(question) or self.is_spent(question, until)):
            self.run_round()
            on_round()
