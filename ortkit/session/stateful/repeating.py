"""The short way through the usual step on the CPU: one that is like the step before it.

The model's run leaves the CPU's caches cold, so each call here costs several microseconds.
"""

from __future__ import annotations

from collections.abc import Mapping
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

from ortkit.analysis.state import TokenInputs
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.runtime import NativeBinding
from ortkit.session.bound_run import BoundRun
from ortkit.session.loaded import LoadedModel
from ortkit.session.stateful.history import History
from ortkit.session.stateful.running import StepRunner

# A loop holds one step's results while it takes the next. One that keeps more gets copies.
_LENT_SLOTS = 2


class _Slot:
    """A binding with its own results, which are written again once the caller drops them."""

    def __init__(self, native: NativeBinding, results: dict[str, Array], *, is_lent: bool) -> None:
        self.native, self.results, self.is_lent = native, results, is_lent
        self.own_references = self.references()

    def references(self) -> int:
        """Every view and export of a result keeps a reference to its array."""
        return sum(map(getrefcount, self.results.values()))


class RepeatedStep:
    """Keeps the feeds, the results and any cache in place bound from one step to the next."""

    def __init__(
        self,
        model: LoadedModel,
        inputs: TokenInputs,
        runner: StepRunner,
        state: Mapping[str, Buffer],
        feeds: Mapping[str, Array],
        unchanging: Mapping[str, Buffer],
        results: Mapping[str, Array],
        rows: int,
    ) -> None:
        """The arguments are those of a step of one token that has succeeded, and what it gave."""
        self.state, self.names = state, tuple(results)
        """`state` is what the next step must start from."""
        self._guard, self._runner, self._rows = model.guard, runner, rows
        self._most_tokens = runner.most_tokens
        self._mask, specs = inputs.mask, model.signature.feedable
        self._ones = np.ones(0, specs[inputs.mask].dtype if inputs.mask else bool)
        self._feeds = {name: array.copy() for name, array in feeds.items()}
        own, self._positions = dict(self._feeds), None
        if name := inputs.positions:
            own[name] = self._positions = np.zeros((rows, 1), specs[name].dtype)
        self._inputs = {name: Buffer.from_array(array) for name, array in own.items()}
        self._inputs |= unchanging
        self._model, self._in_place = model, runner.cache.targets if runner.cache else {}
        self._like = {name: (array.shape, array.dtype) for name, array in results.items()}
        self._slots: list[_Slot] = []

    def run(self, feeds: Any, history: History, number: int) -> dict[str, Array] | None:
        """None if the step is of another kind. After an error, this must not be used again."""
        own, runner, state, total = self._feeds, self._runner, self.state, history.length + 1
        if type(feeds) is not dict or feeds.keys() != own.keys() or total > self._most_tokens:
            return None
        for name, array in own.items():
            value = feeds[name]
            if type(value) is not ndarray or value.dtype is not array.dtype:
                return None
            if value.shape != array.shape:
                return None
            array[...] = value
        masks = self._advance(history, total)
        if self._guard.is_needed:
            runner.check({**self._inputs, **masks}, state, number)
        slot = self._free_slot()
        if not runner.cache:
            state = runner.bind_next(slot.native, state, number)
        slot.native.run_on_arrays(masks, keep_others=True)
        results = {}
        for name, array in slot.results.items():
            results[name] = array.view() if slot.is_lent else array.copy()
        self.state = state
        return results

    def _free_slot(self) -> _Slot:
        for slot in self._slots:
            if slot.references() == slot.own_references:
                return slot
        arrays = {name: np.empty(*like) for name, like in self._like.items()}
        targets = {name: Buffer.from_array(array) for name, array in arrays.items()}
        targets |= self._in_place
        bound = BoundRun(self._model, dict.fromkeys(targets, self._model.device.memory_info))
        native = bound.bind({**self._inputs, **self.state}, targets)
        self._slots.append(_Slot(native, arrays, is_lent=len(self._slots) < _LENT_SLOTS))
        return self._slots[-1]

    def _advance(self, history: History, total: int) -> dict[str, Array]:
        """Write the step's positions, and return its mask by name."""
        rows, is_padded = self._rows, history.real is not None
        if self._positions is not None:
            counts = history.counts(rows)[:, None] if is_padded else history.length
            self._positions[...] = counts + history.first_position
        if not self._mask:
            return {}
        if is_padded:
            mask = history.next_mask(rows, 1, None, packs=self._runner.packs)
            return {self._mask: mask.astype(self._ones.dtype, order="C")}
        if len(self._ones) < rows * total:
            self._ones = np.ones(2 * rows * total, self._ones.dtype)
        return {self._mask: ndarray((rows, total), self._ones.dtype, self._ones)}
