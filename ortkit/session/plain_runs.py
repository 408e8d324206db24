"""Counting the runs that are not replayed, which can overwrite memory that a graph reads."""

from collections import Counter
from collections.abc import Hashable

_MOST_SHAPES_COUNTED = 4096


class PlainRuns:
    def __init__(self) -> None:
        self.epoch = 0
        """Changes when every captured graph is due for another check."""
        self._counts: Counter[Hashable] = Counter()

    def count(self, shapes: Hashable = None) -> int:
        """Note a run. Returns how many there have been of these shapes."""
        if len(self._counts) >= _MOST_SHAPES_COUNTED:
            self._counts.clear()
        count = self._counts[shapes] = self._counts[shapes] + 1
        # Checking after every plain run would make mixed traffic slower than no replay at all.
        self.epoch += count.bit_count() == 1
        return count
