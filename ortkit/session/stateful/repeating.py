"""The short way through the usual step on the CPU: one that is like the step before it.

The model's run leaves the CPU's caches cold, so each call here costs several microseconds.
"""

from __future__ import annotations

import math
from sys import getrefcount
from typing import Any

import numpy as np
from numpy import ndarray

from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.runtime import NativeBinding
from ortkit.session.bound_run import bind
from ortkit.session.feeds import Feeds
from ortkit.session.stateful.history import History
from ortkit.session.stateful.running import Step, StepRunner
from ortkit.session.stateful.store import Contents, Store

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


def can_repeat(store: Store, runner: StepRunner, feeds: Feeds, results: Feeds) -> bool:
    """After a step of one token: whether the next can reuse its buffers, and has known shapes."""
    native, contents, layout = store.model.native, store.contents, runner.layout
    if not (runner.binds and native.only_on_cpu and native.unguarded):
        return False
    sets_flag = layout.flag and layout.flag.name in {*feeds, *contents.kept}
    is_counted = layout.tokens.new or not store.growing
    if runner.replays or runner.overwritten or sets_flag or not is_counted:
        return False
    arrays = (*feeds.values(), *results.values())
    if not all(type(each) is ndarray and each.dtype.isbuiltin == 1 for each in arrays):
        return False
    if runner.cache:
        return not runner.alternating
    lengths = {contents.buffers[k.input].shape[k.growing_axis or 0] for k in store.growing}
    keeps_all = lengths <= {contents.history.length} and not any(k.is_window for k in store.growing)
    return keeps_all and runner.foreseeable == runner.alternating


class RepeatedStep:
    """Keeps the feeds, the results and any cache in place bound from one step to the next."""

    def __init__(
        self, store: Store, runner: StepRunner, step: Step, feeds: Feeds, results: Feeds
    ) -> None:
        """`step` is the one that was just taken, with the caller's `feeds` and its `results`."""
        self._store, self._runner, self._rows, self._names = store, runner, step.rows, step.results
        self._state, self._kept = store.contents.buffers, store.contents.kept
        capacity = runner.cache.capacity if runner.cache else math.inf
        self._most_tokens = min(capacity, runner.max_length or math.inf)
        inputs, specs = runner.layout.tokens, store.model.signature.feedable
        self._mask, self._limits = inputs.mask, store.model.limits
        self._ones = np.ones(0, specs[inputs.mask].dtype if inputs.mask else bool)
        self._feeds = {name: array.copy() for name, array in feeds.items()}
        own, self._positions = dict(self._feeds), None
        if name := inputs.positions:
            own[name] = self._positions = np.zeros((step.rows, 1), specs[name].dtype)
        self._inputs = step.with_arrays(own).feeds
        self._like = {name: (array.shape, array.dtype) for name, array in results.items()}
        self._slots: list[_Slot] = []

    def run(self, feeds: Any, names: tuple[str, ...]) -> dict[str, Array] | None:
        """None if the step is of another kind. After an error, this must not be used again."""
        own, runner, state, before = self._feeds, self._runner, self._state, self._store.contents
        history, total = before.history, before.history.length + 1
        if before.buffers is not state or before.kept is not self._kept or before.is_spoilt:
            return None
        if type(feeds) is not dict or feeds.keys() != own.keys():
            return None
        if names != self._names or total > self._most_tokens:
            return None
        for name, array in own.items():
            value = feeds[name]
            if type(value) is not ndarray or value.dtype is not array.dtype:
                return None
            if value.shape != array.shape:
                return None
            array[...] = value
        masks = self._advance(history, total)
        if self._limits.is_needed:
            runner.check({**self._inputs, **masks}, state, before.runs)
        slot = self._free_slot()
        if not runner.cache:
            state = self._bind_next(slot.native, before.runs % 2)
        slot.native.run_on_arrays(masks, keep_others=True)
        results = {}
        for name, array in slot.results.items():
            results[name] = array.view() if slot.is_lent else array.copy()
        after = Contents(state, before.kept, history.extended(1), before.runs + 1, before.sources)
        self._state, self._store.contents = state, after
        return results

    def _bind_next(self, native: NativeBinding, turn: int) -> dict[str, Buffer]:
        """Bind the state, and the buffers of the next, which are returned."""
        state, links = self._state, self._runner.alternating
        shapes, inputs, outputs, after = {}, {}, {}, dict(state)
        for link in links:
            shape, axis = state[link.input].shape, link.growing_axis
            if axis is not None:
                shape = (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])
            shapes[link.output] = shape
        targets = self._runner.blocks[turn].shaped(shapes)
        for link in links:
            after[link.input] = target = targets[link.output]
            inputs[link.input], outputs[link.output] = state[link.input].value, target.value
        native.bind_all(inputs, outputs)
        return after

    def _free_slot(self) -> _Slot:
        for slot in self._slots:
            if slot.references() == slot.own_references:
                return slot
        arrays = {name: np.empty(*like) for name, like in self._like.items()}
        targets = {name: Buffer.from_array(array) for name, array in arrays.items()}
        targets |= self._runner.cache.targets if self._runner.cache else {}
        native = bind(self._store.model, {**self._inputs, **self._state}, targets)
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
            mask = history.next_mask(rows, 1, None, packs=self._runner.layout.tokens.packs)
            return {self._mask: mask.astype(self._ones.dtype, order="C")}
        if len(self._ones) < rows * total:
            self._ones = np.ones(2 * rows * total, self._ones.dtype)
        return {self._mask: ndarray((rows, total), self._ones.dtype, self._ones)}
