"""Runs under `Options(pinned=True)`, whose transfers go through reused page-locked memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ortkit.runtime import RunControl
from ortkit.session.feeds import Feeds
from ortkit.session.loaded import LoadedModel
from ortkit.session.scratchpad import PadRunner


class PinnedRunner:
    """Lends each concurrent caller a scratchpad, as page-locked memory is slow to allocate."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._idle: dict[Sequence[str], list[PadRunner]] = {}

    def run(
        self, feeds: Feeds, outputs: Iterable[str] | None = None, control: RunControl = None
    ) -> dict[str, Any]:
        with self._borrow(self._model.signature.select(outputs)) as pad:
            return {
                name: result.copy() if isinstance(result, np.ndarray) else result
                for name, result in pad.run(feeds, control).items()
            }

    def run_tensors(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        names = self._model.signature.select(outputs)
        with self._borrow(names) as pad:
            return self._model.run_tensors(feeds, names, pad.staging)

    @contextmanager
    def _borrow(self, names: Sequence[str]) -> Iterator[PadRunner]:
        idle = self._idle.setdefault(names, [])
        try:
            pad = idle.pop()
        except IndexError:
            pad = PadRunner(self._model, names)
        try:
            yield pad
        finally:
            idle.append(pad)
