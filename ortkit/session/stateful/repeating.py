"""The short way through the usual step: one more token for each row of a cache in place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from ortkit.analysis.state import TokenInputs
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.session.bound_run import BoundRun
from ortkit.session.loaded import LoadedModel
from ortkit.session.stateful.history import History
from ortkit.session.stateful.storage import InPlaceCache


class RepeatedStep:
    """Repeats a step that has succeeded on the CPU, with everything but its feeds left bound."""

    def __init__(
        self,
        model: LoadedModel,
        inputs: TokenInputs,
        cache: InPlaceCache,
        feeds: Mapping[str, Array],
        results: Mapping[str, Array],
        rows: int,
    ) -> None:
        assert inputs.mask
        self.buffers, self.names, self._capacity = cache.inputs, tuple(results), cache.capacity
        self._guard, self._rows = model.guard, rows
        self._like = {name: (array.shape, array.dtype) for name, array in feeds.items()}
        self._results = {name: np.empty_like(array) for name, array in results.items()}
        specs, self._mask, self._positions = model.signature.feedable, inputs.mask, inputs.positions
        self._ones = np.ones(rows * cache.capacity, specs[inputs.mask].dtype)
        self._position = np.zeros((rows, 1), specs[inputs.positions or inputs.mask].dtype)
        targets = {n: Buffer.from_array(a) for n, a in self._results.items()} | cache.targets
        bound = BoundRun(model, dict.fromkeys(targets, model.device.memory_info))
        self._native = bound.bind(cache.inputs, targets)

    def run(self, feeds: Any, history: History) -> dict[str, Array] | None:
        """None if the step is of another kind. After an error, this must not be used again."""
        like, total = self._like, history.length + 1
        if type(feeds) is not dict or len(feeds) != len(like) or total > self._capacity:
            return None
        for name, value in feeds.items():
            if type(value) is not ndarray or (value.shape, value.dtype) != like.get(name):
                return None
            if not value.flags.carray:
                return None
        rows = self._rows
        arrays = {**feeds, self._mask: self._ones[: rows * total].reshape(rows, total)}
        if history.real is not None:
            counts = history.counts(rows)[:, None]
            arrays[self._mask] = (np.arange(total) <= counts).astype(self._ones.dtype)
        if self._positions:
            self._position[:] = history.length if history.real is None else counts
            self._position += history.first_position
            arrays[self._positions] = self._position
        if self._guard.is_needed:
            self._guard.check(arrays)
        self._native.run_on_arrays(arrays, keep_others=True)
        return {name: array.copy() for name, array in self._results.items()}
