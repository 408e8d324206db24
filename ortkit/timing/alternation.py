"""Running several sides in turn, so that a drifting machine affects all of them alike."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Alternation(Generic[_T]):
    """Each side is a function from the round's number to its measurement. The caller stops it."""

    def __init__(self, sides: Iterable[Callable[[int], _T]]) -> None:
        self._sides = list(sides)
        self._rounds: list[dict[int, _T]] = []

    @property
    def rounds(self) -> int:
        return len(self._rounds)

    def run_round(self) -> None:
        """Run each side once. Going first pays for a cold cache, so the order rotates."""
        number, count = self.rounds, len(self._sides)
        order = ((number + offset) % count for offset in range(count))
        self._rounds.append({index: self._sides[index](number) for index in order})

    def by_side(self) -> list[list[_T]]:
        """Each side's measurements in the rounds that all finished. Safe from any thread."""
        rounds = list(self._rounds)
        return [[each[index] for each in rounds] for index in range(len(self._sides))]
