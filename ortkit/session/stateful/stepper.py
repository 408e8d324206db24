"""A state's contents, and the changes from one to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ortkit._util.text import format_names
from ortkit.analysis.state import Link, StateLayout
from ortkit.device import Tensor, buffer_of
from ortkit.errors import InputError, LimitError, RunError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.session.feeds import Feeds, tensor_shapes
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.stateful import packing
from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.feeding import StepReader
from ortkit.session.stateful.history import History, TokenFeeds
from ortkit.session.stateful.repeating import RepeatedStep
from ortkit.session.stateful.running import StepRunner
from ortkit.session.stateful.storage import on_device, to_host


class _Contents(NamedTuple):
    """Replaced whole when a change succeeds, so that neither an error nor Ctrl-C leaves half."""

    buffers: Mapping[str, Buffer]
    """By input. Before the first step, only those that were given."""
    kept: Mapping[str, Tensor]
    history: History = History()
    runs: int = 0
    sources: Array | None = None
    """Rows with the same number here have the same kept inputs and cross-attention cache."""
    is_spoilt: bool = False


class StateTensor(Tensor):
    """A copy of one tensor of a state, which tells `reset` what tokens it stands for."""

    __slots__ = ("history", "is_placeholder", "kept", "layout")
    history: History
    is_placeholder: bool
    """Whether it stands for a cache that the first step has yet to make."""
    kept: Mapping[str, Tensor]
    layout: StateLayout


class Stepper:
    """All that an open State holds."""

    def __init__(
        self,
        model: LoadedModel,
        runner: Runner,
        catalog: StateCatalog,
        layout: StateLayout,
        max_length: int | None,
    ) -> None:
        if max_length is not None and not (_is_whole(max_length) and max_length > 0):
            raise InputError(f"max_length must be a whole number from 1 up, not {max_length!r}.")
        self.layout, self._model, self._mover = layout, model, catalog.mover
        self._max_length = max_length = max_length and int(max_length)
        self._arguments = (model, runner, catalog, layout, max_length)
        self._tokens = TokenFeeds(layout, model.signature.feedable)
        self._reader = StepReader(model, layout, self._tokens.names)
        self._runner = StepRunner(model, runner, catalog, layout, max_length)
        self._contents = _Contents({}, {})
        self._copies: dict[str, Buffer] | None = None
        self._repeat: RepeatedStep | None = None
        made_for_repeats = {layout.tokens.mask, layout.tokens.positions}
        self._may_repeat = self._tokens.names <= made_for_repeats and not self._tokens.fixed_width
        self._changing = [link for link in layout.links if not link.is_constant]
        self._growing = [link for link in self._changing if link.growing_axis is not None]
        self._batched = [link for link in self._changing if link.batch_axis is not None]

    @property
    def length(self) -> int:
        return self._contents.history.length

    def run(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        before, repeat, self._copies = self._contents, self._repeat, None
        names = self._reader.results(outputs)
        if repeat and repeat.state is before.buffers and repeat.names == names:
            self._repeat = None  # a binding that has failed must not run again
            try:
                results = (
                    None if before.is_spoilt else repeat.run(feeds, before.history, before.runs)
                )
            except Exception:  # the long way finds out what went wrong
                results = self._run(feeds, names)
                self._may_repeat, self._repeat = False, None
                return results
            self._repeat = repeat
            if results is not None:
                self._contents = _Contents(
                    repeat.state,
                    before.kept,
                    before.history.extended(1),
                    before.runs + 1,
                    before.sources,
                )
                return results
        return self._run(feeds, names)

    def reset(self, initial: Feeds) -> None:
        saved = _state_tensors(initial)
        # A merged decoder would take a placeholder for the cross-attention cache of a first step.
        if unmade := {name for name, each in saved.items() if each.is_placeholder}:
            initial = {name: value for name, value in initial.items() if name not in unmade}
        buffers, kept = self._reader.initial(initial)
        own = [each for each in saved.values() if each.layout is self.layout]
        if own and all(link.input in saved for link in self._changing):
            kept = {**own[0].kept, **kept}
        given = [initial[link.input] for link in self._changing if link.input in buffers]
        history, old = History(), self._contents.history
        if given and all(isinstance(each, StateTensor) for each in given):
            history = given[0].history
            if len({each.history.length for each in given}) > 1:
                raise InputError("initial mixes tensors of different steps. Give those of one.")
        elif any(link.token_axis is not None and link.input in buffers for link in self._changing):
            length = self._held(buffers)
            # The arrays may be this state's own, older or reordered, so any token may be padding.
            is_unsure = old.real is not None and 0 < length <= old.length
            rows = self._rows(_Contents(buffers, kept))
            real = np.zeros((rows, length), bool) if is_unsure else None
            history = History(length, real, is_guess=True)
        self._contents, self._copies = _Contents(buffers, kept, history), None
        self._repeat = None

    def tensors(self) -> dict[str, Tensor]:
        contents = self._intact()
        if self._copies is None:
            copies = self._copied(contents, self.layout.links)
            for link in self._missing(copies):
                with suppress(InputError):  # only `initial` can give it a shape
                    copies |= self._reader.empty([link], {})
            self._copies = copies
        tensors: dict[str, Tensor] = {}
        for link in self.layout.links:
            if link.input in self._copies:
                tensors[link.input] = each = StateTensor(
                    self._model.device, self._copies[link.input]
                )
                each.history, each.kept, each.layout = contents.history, contents.kept, self.layout
                is_cache = link.is_constant or link.growing_axis is not None
                each.is_placeholder = is_cache and link.input not in contents.buffers
        return tensors

    def copy(self) -> Stepper:
        contents, twin = self._intact(), Stepper(*self._arguments)
        # No step writes kept inputs or a cross-attention cache, so the two states share those.
        buffers = {**contents.buffers, **self._copied(contents, self._changing)}
        twin._contents = contents._replace(buffers=buffers)
        return twin

    def rewind(self, count: int) -> None:
        contents = self._intact()
        history, buffers = contents.history, contents.buffers
        if not (_is_whole(count) and 0 <= count <= history.length):
            raise InputError(
                f"count must be from 0 to the length, {history.length}, not {count!r}."
            )
        if not count:
            return
        length, cache, trimmed = history.length - int(count), self._runner.cache, {}
        for link in self._changing:
            buffer, axis = buffers.get(link.input), link.token_axis
            if buffer is None or axis is None or buffer.shape[axis] < history.length:
                raise InputError(
                    f"The state {link.input!r} does not hold every token apart, so it cannot go "
                    "back. Call copy() at the point that you will want to return to."
                )
            if not (cache and cache.inputs.get(link.input) is buffer):
                size = length if link.growing_axis is not None else buffer.shape[axis]
                trimmed[link.input] = self._mover.take(buffer, None, (axis, length), size)
        history = history.part(slice(None), length)
        if cache:
            cache.forget_after(int(history.counts(1).min()))
        buffers = {**buffers, **trimmed} if trimmed else buffers
        self._contents, self._copies = contents._replace(buffers=buffers, history=history), None

    def reorder(self, given: Iterable[int]) -> None:
        contents, cache = self._intact(), self._runner.cache
        count, history = self._rows(contents), contents.history
        rows = _checked_rows(given, count)
        if np.array_equal(rows, np.arange(count)):
            return
        if self._changing and not self._batched:
            names = format_names(link.input for link in self._changing)
            raise InputError(f"{names} has no free batch axis. Export the model with one.")
        sources = np.arange(count) if contents.sources is None else contents.sources
        keeps_sources = np.array_equal(sources[rows], sources)
        moved, kept = {}, dict(contents.kept)
        in_cache = cache.inputs if cache and cache.holds(contents.buffers) else {}
        for link in self.layout.links:
            buffer, axis = contents.buffers.get(link.input), link.batch_axis
            stays = link.input in in_cache or (link.is_constant and keeps_sources)
            if buffer and axis is not None and not stays:
                # Some exports fold the heads into the batch axis.
                each = buffer.shape[axis] // count
                indices = (rows[:, None] * each + np.arange(each)).ravel()
                moved[link.input] = self._mover.take(buffer, (axis, indices)) if each else buffer
        for name, tensor in () if keeps_sources else contents.kept.items():
            axis = self._batch_axis_of(self._model.signature.feedable[name])
            if axis is not None and tensor.shape[axis] == count:
                buffer = self._mover.take(buffer_of(tensor), (axis, rows))
                kept[name] = Tensor(self._model.device, buffer)
        self._copies, buffers = None, {**contents.buffers, **moved}
        if cache and in_cache:
            self._contents = contents._replace(is_spoilt=len(rows) == count)
            cache.reorder(rows, history.counts(count))
            buffers = cache.inputs if len(in_cache) == len(buffers) else buffers | cache.inputs
        history = history.part(rows, history.length)
        if contents.kept and not keeps_sources:
            self._repeat = None  # which has the old ones bound
        self._contents = _Contents(buffers, kept, history, contents.runs, sources[rows])

    def _run(self, feeds: Feeds, names: tuple[str, ...]) -> dict[str, Any]:
        """The long way through a step, which takes any feeds and checks them all."""
        before, reader, inputs = self._intact(), self._reader, self.layout.tokens
        fed: dict[str, Any] = reader.feeds(feeds, before.kept, has_state=bool(before.buffers))
        if not before.runs:
            shapes = tensor_shapes({**fed, **before.buffers})
            empty = reader.empty(self._missing(before.buffers), shapes)
            before = before._replace(buffers={**before.buffers, **empty})
        if reader.reads_state(fed):
            self._check_rows(fed, before)
        else:
            before = before._replace(history=History(), sources=None)
        rows, count, real = 1, 1, None
        if inputs.new:
            shape = fed[inputs.new[0]].shape
            rows, count = shape[0] if inputs.new[1] else 1, shape[inputs.new[1]]
        self._check_length(before.history.length + count)
        given = {n: to_host(self._model, fed.pop(n)) for n in self._tokens.names & fed.keys()}
        if self._tokens.names:
            held = self._held(before.buffers)
            history, real = self._tokens.read(given, before.history, rows, count, held)
            before = before._replace(history=history)
        step = self._packed_step if inputs.packs and inputs.new else self._step
        results, after = step(before, fed, names, rows, count, real)
        self._contents = after
        if self._may_repeat and count == 1 and not given and before.runs:
            self._repeat = self._repeat_of(feeds, fed, results, rows)
        return results

    def _repeat_of(
        self, feeds: Feeds, fed: Mapping[str, Any], results: Mapping[str, Any], rows: int
    ) -> RepeatedStep | None:
        """What repeats the step that was just taken, if that can be done."""
        state, inputs, runner = self._contents.buffers, self.layout.tokens, self._runner
        arrays = (*feeds.values(), *results.values())
        is_plain = all(type(each) is np.ndarray and each.dtype.isbuiltin == 1 for each in arrays)
        is_counted = inputs.new or not self._growing
        sets_flag = self.layout.flag and self.layout.flag.name in {*feeds, *self._contents.kept}
        if not (is_plain and is_counted and runner.can_repeat(state, self.length)) or sets_flag:
            return None
        unchanging = {name: buffer for name, buffer in fed.items() if name not in feeds}
        return RepeatedStep(self._model, inputs, runner, state, feeds, unchanging, results, rows)

    def _step(
        self,
        before: _Contents,
        fed: Mapping[str, Any],
        names: tuple[str, ...],
        rows: int,
        count: int,
        real: Array | None,
    ) -> tuple[dict[str, Any], _Contents]:
        """One run of the model."""
        history, runner, inputs = before.history, self._runner, self.layout.tokens
        if self._tokens.names:
            held = self._held(before.buffers)
            made = self._tokens.make(history, rows, count, None if inputs.packs else real, held)
            fed = {**fed, **{name: Buffer.from_array(array) for name, array in made.items()}}
        history = history.extended(count, real)
        runner.check(fed, before.buffers, before.runs)
        if runner.overwrites:  # which a failed step cannot undo, unlike tokens past the old length
            self._contents = self._contents._replace(is_spoilt=True)
        length = history.length if inputs.new else runner.length_in(fed)
        self._check_length(length)
        results, buffers = runner.run(
            fed, before.buffers, names, self._reader.reads_state(fed), before.runs, length, count
        )
        if self._growing and not runner.cache:
            length = self._held(buffers)
        if self._growing and (length > history.length or not inputs.new):
            history = history.extended(length - history.length)
            self._check_length(length)
        return results, _Contents(buffers, before.kept, history, before.runs + 1, before.sources)

    def _packed_step(
        self,
        before: _Contents,
        fed: Mapping[str, Any],
        names: tuple[str, ...],
        rows: int,
        count: int,
        real: Array | None,
    ) -> tuple[dict[str, Any], _Contents]:
        """A step of GroupQueryAttention, which needs padding behind the real tokens."""
        if count == 1 or (rows == 1 and real is None):
            return self._step(before, fed, names, rows, count, real)
        model, outputs = self._model, self._model.signature.outputs
        per_token = {
            name: to_host(model, buffer)
            for name, buffer in fed.items()
            if name not in before.kept and getattr(buffer, "shape", ())[:2] == (rows, count)
        }

        def with_tokens(arrays: Mapping[str, Array]) -> dict[str, Any]:
            return {**fed, **{name: Buffer.from_array(array) for name, array in arrays.items()}}

        if real is None or all(packing.has_tokens(outputs[name]) for name in names):
            order = packing.real_first(np.ones((rows, count), bool) if real is None else real)
            packed = fed if real is None else with_tokens(packing.in_order(per_token, order))
            try:
                results, after = self._step(before, packed, names, rows, count, real)
            except (RunError, InputError):
                # The runtime may refuse several tokens for each of several rows after a past.
                if rows == 1 or not (before.history.length or self._runner.overwrites):
                    raise
            else:
                if real is None:
                    return results, after
                moved = {n: v for n, v in results.items() if np.shape(v)[:2] == (rows, count)}
                return results | packing.in_order(moved, order.argsort(axis=1)), after
        if not self._runner.cache and not self._runner.overwrites:
            # The second of these runs would write over the state that a failure must go back to.
            saved = {n: on_device(model, b) for n, b in self._contents.buffers.items()}
            self._contents = self._contents._replace(buffers=saved)
        steps = []
        for index in range(count):
            column = with_tokens({n: array[:, [index]] for n, array in per_token.items()})
            is_real = None if real is None or real[:, index].all() else real[:, [index]]
            results, before = self._step(before, column, names, rows, 1, is_real)
            steps.append(results)
        return packing.joined(steps, outputs), before

    def _intact(self) -> _Contents:
        if self._contents.is_spoilt:
            raise RunError("A step failed while it rewrote part of the cache. Call reset() first.")
        return self._contents

    def _copied(self, contents: _Contents, links: Iterable[Link]) -> dict[str, Buffer]:
        """Copies of the part of each tensor that is in use."""
        copies = {}
        for link in links:
            if buffer := contents.buffers.get(link.input):
                used = (len(buffer.shape) - 2, contents.history.length) if link.in_place else None
                copies[link.input] = self._mover.take(buffer, tokens=used)
        return copies

    def _missing(self, state: Mapping[str, Buffer]) -> list[Link]:
        """The links with no value yet. One whose input has a default starts from that."""
        required = self._model.signature.required
        return [k for k in self.layout.links if k.input in required and k.input not in state]

    def _held(self, state: Mapping[str, Buffer]) -> int:
        """The size of the longest growing axis."""
        links = (link for link in self._growing if link.input in state)
        return max([state[link.input].shape[link.growing_axis or 0] for link in links], default=0)

    def _rows(self, contents: _Contents) -> int:
        for link in self.layout.links:
            if link.batch_axis is not None and link.input in contents.buffers:
                dim = link.empty_shape[link.batch_axis] if link.empty_shape else None
                of_one_row = self.layout.evaluate(dim or 1, {}) or 1
                return contents.buffers[link.input].shape[link.batch_axis] // of_one_row
        for name, tensor in contents.kept.items():
            if (axis := self._batch_axis_of(self._model.signature.feedable[name])) is not None:
                return tensor.shape[axis]
        if not contents.buffers:
            raise InputError("The state is empty, so it has no rows yet. Take a step first.")
        return 1

    def _check_rows(self, fed: Mapping[str, Any], contents: _Contents) -> None:
        """The model might broadcast one row's state to all, with no error."""
        if self.layout.rows and any(link.input in contents.buffers for link in self._batched):
            name, axis = self.layout.rows
            if name in fed and (given := fed[name].shape[axis]) != (rows := self._rows(contents)):
                raise InputError(
                    f"Input {name!r} has {given} rows, and the state has {rows}. Change the batch "
                    "with reorder(rows), or start again with reset()."
                )

    def _batch_axis_of(self, spec: TensorSpec) -> int | None:
        """That of a kept input: the axis named as the state's batch is, or else a free first."""
        specs, shape = self._model.signature.feedable, spec.shape
        for link in self._batched[:1]:
            name = (specs[link.input].shape or ())[link.batch_axis or 0]
            if shape and name is not None and name in shape:
                return shape.index(name)
            if shape and name is not None and len(shape) == 1 and isinstance(shape[0], str):
                return None
        return 0 if shape and not isinstance(shape[0], int) else None

    def _check_length(self, length: int) -> None:
        unit = "tokens" if self._growing or self.layout.tokens.new else "steps"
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


def _state_tensors(initial: Feeds) -> dict[str, StateTensor]:
    items = initial.items() if isinstance(initial, Mapping) else ()
    return {name: value for name, value in items if isinstance(value, StateTensor)}


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _checked_rows(given: Any, count: int) -> Array:
    with suppress(TypeError, ValueError):
        rows = np.asarray(given if hasattr(given, "__array__") else list(given))
        is_list = rows.ndim == 1 and rows.size and rows.dtype.kind in "iu"
        if is_list and rows.min() >= 0 and rows.max() < count:
            return rows.astype(np.intp)
    raise InputError(
        f"rows must list at least one of the state's {count} rows, by numbers from 0 to "
        f"{count - 1}, not {given!r:.60}."
    )
