"""A step of a state: checking its feeds, completing them, and keeping the next state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ortkit._util.text import format_names
from ortkit.analysis.state import StateLayout
from ortkit.errors import InputError, LimitError
from ortkit.session.feeds import Feeds, tensor_shapes
from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.history import NO_HISTORY, TokenFeeds
from ortkit.session.stateful.packing import Outcome, run_packed
from ortkit.session.stateful.repeating import RepeatedStep, can_repeat
from ortkit.session.stateful.running import Step, StepRunner
from ortkit.session.stateful.storage import to_host
from ortkit.session.stateful.store import Contents, Store, is_whole


class Stepper:
    """All that an open State holds."""

    def __init__(self, catalog: StateCatalog, layout: StateLayout, max_length: int | None) -> None:
        if max_length is not None and not (is_whole(max_length) and max_length > 0):
            raise InputError(f"max_length must be a whole number from 1 up, not {max_length!r}.")
        self._catalog, self._layout, self._model = catalog, layout, catalog.model
        self._max_length, signature = max_length and int(max_length), catalog.model.signature
        self._runner = StepRunner(catalog, layout, self._max_length)
        self._tokens = TokenFeeds(layout, signature.feedable)
        self.store = Store(catalog, layout, self._runner.cache)
        self.links = {link.output: link.input for link in layout.links}
        self._state = set(self.links.values())
        self._required = signature.required - self._state - self._tokens.names
        self._results = tuple(name for name in signature.outputs if name not in self.links)
        self._repeat: RepeatedStep | None = None
        made_for_repeats = {layout.tokens.mask, layout.tokens.positions}
        self._may_repeat = self._tokens.names <= made_for_repeats and not self._tokens.fixed_width

    def run(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        names = self._results if outputs is None else self._selected(outputs)
        repeat, self._repeat = self._repeat, None  # a binding that has failed must not run again
        try:
            results = repeat.run(feeds, names) if repeat else None
        except Exception:  # the long way finds out what went wrong
            results = self._run(feeds, names)
            self._may_repeat, self._repeat = False, None
            return results
        self._repeat = repeat
        return self._run(feeds, names) if results is None else results

    def reset(self, initial: Feeds) -> None:
        self.store.reset(initial)
        self._repeat = None

    def copy(self) -> Stepper:
        twin = Stepper(self._catalog, self._layout, self._max_length)
        twin.store.contents = self.store.copy()
        return twin

    def _selected(self, outputs: Iterable[str]) -> tuple[str, ...]:
        names = self._model.signature.select(outputs)
        for name in self.links.keys() & names:
            raise InputError(f"{name!r} is state. Read it as state.tensors[{self.links[name]!r}].")
        return tuple(names)

    def _run(self, feeds: Feeds, names: tuple[str, ...]) -> dict[str, Any]:
        """The long way through a step, which takes any feeds and checks them all."""
        store, inputs, flag = self.store, self._layout.tokens, self._layout.flag
        before = store.intact()
        fed = self._read(feeds, before)
        if not before.runs:
            shapes = tensor_shapes({**fed, **before.buffers})
            empty = {link.input: store.zeros(link, shapes) for link in store.missing()}
            before = replace(before, buffers={**before.buffers, **empty})
        reads_state = not flag or to_host(self._model, fed[flag.name]).any() == flag.with_state
        if reads_state:
            self._check_rows(fed, before)
        else:
            before = replace(before, history=NO_HISTORY, sources=None)
        rows, count, real = 1, 1, None
        if inputs.new:
            shape = fed[inputs.new[0]].shape
            rows, count = shape[0] if inputs.new[1] else 1, shape[inputs.new[1]]
        self._check_length(before.history.length + count)
        given = {n: to_host(self._model, fed.pop(n)) for n in self._tokens.names & fed.keys()}
        if self._tokens.names:
            held = store.held(before.buffers)
            history, real = self._tokens.read(given, before.history, rows, count, held)
            before = before if history is before.history else replace(before, history=history)
        step = Step(fed, names, rows, count, real, bool(reads_state))
        if inputs.packs and count > 1 and (rows > 1 or real is not None):
            results, store.contents = run_packed(self._step, before, step, store, self._runner)
        else:
            results, store.contents = self._step(before, step)
        is_usual = self._may_repeat and count == 1 and not given and before.runs
        if is_usual and can_repeat(store, self._runner, feeds, results):
            self._repeat = RepeatedStep(store, self._runner, step, feeds, results)
        return results

    def _read(self, feeds: Feeds, before: Contents) -> dict[str, Any]:
        """The checked feeds, completed by the kept inputs and a merged decoder's branch flag."""
        if isinstance(feeds, Mapping):
            if not self._state.isdisjoint(feeds):
                raise InputError(
                    f"{format_names(name for name in feeds if name in self._state)} is state, so "
                    "it is not fed. Set it with reset(initial=...), or leave it out of `links`."
                )
            feeds = {**before.kept, **feeds}
            if (flag := self._layout.flag) and flag.name not in feeds:
                spec = self._model.signature.feedable[flag.name]
                value = flag.with_state == bool(before.buffers)
                feeds[flag.name] = np.full([1] * len(spec.shape or ()), value, spec.dtype)
        return self._model.reader.read(feeds, self._required, self._state)

    def _step(self, before: Contents, step: Step) -> Outcome:
        """One run of the model."""
        store, runner, inputs = self.store, self._runner, self._layout.tokens
        if self._tokens.names:
            real, held = None if inputs.packs else step.real, store.held(before.buffers)
            made = self._tokens.make(before.history, step.rows, step.tokens, real, held)
            step = step.with_arrays(made)
        history = before.history.extended(step.tokens, step.real)
        runner.check(step.feeds, before.buffers, before.runs)
        if runner.overwritten:  # which a failed step cannot undo, unlike tokens past the old length
            store.contents = replace(store.contents, is_spoilt=True)
        length = history.length if inputs.new else runner.length_in(step.feeds)
        self._check_length(length)
        results, buffers = runner.run(step, before.buffers, before.runs, length)
        if store.growing and not runner.cache:
            length = store.held(buffers)
        if store.growing and (length > history.length or not inputs.new):
            history = history.extended(length - history.length)
            self._check_length(length)
        return results, Contents(buffers, before.kept, history, before.runs + 1, before.sources)

    def _check_rows(self, fed: Mapping[str, Any], contents: Contents) -> None:
        """The model might broadcast one row's state to all, with no error."""
        store = self.store
        if self._layout.rows and any(link.input in contents.buffers for link in store.batched):
            name, axis = self._layout.rows
            if name in fed and (given := fed[name].shape[axis]) != (rows := store.rows(contents)):
                raise InputError(
                    f"Input {name!r} has {given} rows, and the state has {rows}. Change the batch "
                    "with reorder(rows), or start again with reset()."
                )

    def _check_length(self, length: int) -> None:
        unit = "tokens" if self.store.growing or self._layout.tokens.new else "steps"
        if self._max_length and length > self._max_length:
            raise LimitError(
                f"This step would make {length} {unit}, and max_length is {self._max_length}. "
                "Call reset(), or make a state with a larger max_length."
            )
        if (width := self._tokens.fixed_width) and length > width:
            raise LimitError(
                f"This step would make {length} tokens, and the model's mask holds {width}. "
                "Call reset(), or export the model with a longer cache."
            )
