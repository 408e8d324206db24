"""When a captured graph must be compared with a plain run, and that comparison."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from ortkit.accuracy.tolerance import differing
from ortkit.errors import RunError
from ortkit.memory.dtypes import Array
from ortkit.session.plain_runs import PlainRuns

Arrays = Mapping[str, Array]


class Checks:
    """One graph's. A check is due when an input first differs from its captured values, and after
    other shapes have run, since those can overwrite memory that the graph still reads."""

    def __init__(self, plain_runs: PlainRuns, captured: Arrays) -> None:
        self._plain_runs = plain_runs
        self._unchanged = {name: _bytes(array).copy() for name, array in captured.items()}
        self._epoch: int | None = None

    @property
    def unchanged(self) -> Collection[str]:
        """The inputs that no check has yet seen with other values than the captured ones."""
        return self._unchanged.keys()

    def are_due(self, feeds: Arrays) -> bool:
        return self._epoch != self._plain_runs.epoch or bool(self._changed(feeds))

    def passed(self, feeds: Arrays) -> None:
        for name in self._changed(feeds):
            del self._unchanged[name]
        self._epoch = self._plain_runs.epoch

    def expire(self) -> None:
        self._epoch = None

    def _changed(self, feeds: Arrays) -> list[str]:
        return [
            name
            for name, captured in self._unchanged.items()
            if name in feeds and not np.array_equal(captured, _bytes(feeds[name]))
        ]


def mismatch(expected: Arrays, *replayed: Arrays) -> RunError | None:
    names = [name for each in replayed for name in differing(expected, each)]
    return RunError(f"{names[0]!r} differed from a plain run's") if names else None


def _bytes(array: Array) -> Array:
    """Compared as bytes, a NaN equals itself and 0 does not equal -0."""
    return np.ravel(array).view(np.uint8)
