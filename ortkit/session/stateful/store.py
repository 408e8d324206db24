"""What a state holds between steps, and the changes to it that run no step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from ortkit._util.text import format_names, format_shape, suggest
from ortkit.analysis.state import Link, StateLayout
from ortkit.device import Tensor, buffer_of
from ortkit.errors import InputError, RunError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import Shape
from ortkit.session.feeds import Feeds
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.history import NO_HISTORY, History
from ortkit.session.stateful.storage import InPlaceCache, on_device


@dataclass
class Contents:
    """Replaced whole when a change succeeds, so that neither an error nor Ctrl-C leaves half."""

    buffers: Mapping[str, Buffer]
    """By input. Before the first step, only those that were given."""
    kept: Mapping[str, Tensor]
    """The inputs that `reset` was given and that are not state."""
    history: History = NO_HISTORY
    runs: int = 0
    sources: Array | None = None
    """Rows with the same number here have the same kept inputs and cross-attention cache."""
    is_spoilt: bool = False
    copies: dict[str, Buffer] | None = field(default=None, init=False)
    """What `tensors` has copied, so that reading it once for each name copies only once."""


class StateTensor(Tensor):
    """A copy of one tensor of a state, which tells `reset` what tokens it stands for."""

    __slots__ = ("history", "is_placeholder", "kept", "layout")
    history: History
    is_placeholder: bool
    """Whether it stands for a cache that the first step has yet to make."""
    kept: Mapping[str, Tensor]
    layout: StateLayout


class Store:
    def __init__(
        self, catalog: StateCatalog, layout: StateLayout, cache: InPlaceCache | None
    ) -> None:
        self.contents = Contents({}, {})
        self.model, self.mover = catalog.model, catalog.mover
        self._layout, self._cache = layout, cache
        self._changing = [link for link in layout.links if not link.is_constant]
        self.growing = [link for link in self._changing if link.growing_axis is not None]
        self.batched = [link for link in self._changing if link.batch_axis is not None]

    def intact(self) -> Contents:
        if self.contents.is_spoilt:
            raise RunError("A step failed while it rewrote part of the cache. Call reset() first.")
        return self.contents

    def reset(self, initial: Feeds) -> None:
        saved = {}
        if isinstance(initial, Mapping):
            self._check_names(initial)
            saved = {name: each for name, each in initial.items() if isinstance(each, StateTensor)}
            # A merged decoder would take a placeholder for the cache of its first step.
            unmade = {name for name, each in saved.items() if each.is_placeholder}
            initial = {name: value for name, value in initial.items() if name not in unmade}
        buffers, kept = self._uploaded(initial)
        own = [each for each in saved.values() if each.layout is self._layout]
        if own and all(link.input in saved for link in self._changing):
            kept = {**own[0].kept, **kept}
        given = [link for link in self._changing if link.input in buffers]
        contents, old = Contents(buffers, kept), self.contents.history
        if given and all(link.input in saved for link in given):
            if len({saved[link.input].history.length for link in given}) > 1:
                raise InputError("initial mixes tensors of different steps. Give those of one.")
            contents.history = saved[given[0].input].history
        elif any(link.token_axis is not None for link in given):
            length = self.held(buffers)
            # The arrays may be this state's own, older or reordered, so any token may be padding.
            is_unsure = old.real is not None and 0 < length <= old.length
            real = np.zeros((self.rows(contents), length), bool) if is_unsure else None
            contents.history = History(length, real, is_guess=True)
        self.contents = contents

    def tensors(self) -> dict[str, Tensor]:
        contents, links = self.intact(), self._layout.links
        if contents.copies is None:
            copies = self._copied(links)
            for link in self.missing():
                with suppress(InputError):  # only `initial` can give it a shape
                    copies[link.input] = self.zeros(link, {})
            contents.copies = copies
        tensors: dict[str, Tensor] = {}
        for link in links:
            if buffer := contents.copies.get(link.input):
                tensors[link.input] = each = StateTensor(self.model.device, buffer)
                each.history, each.kept, each.layout = contents.history, contents.kept, self._layout
                is_cache = link.is_constant or link.growing_axis is not None
                each.is_placeholder = is_cache and link.input not in contents.buffers
        return tensors

    def copy(self) -> Contents:
        """No step writes kept inputs or a cross-attention cache, so the copy shares those."""
        contents = self.intact()
        return replace(contents, buffers={**contents.buffers, **self._copied(self._changing)})

    def rewind(self, count: int) -> None:
        contents, cache = self.intact(), self._cache
        history, buffers = contents.history, contents.buffers
        if not (is_whole(count) and 0 <= count <= history.length):
            raise InputError(
                f"count must be from 0 to the length, {history.length}, not {count!r}."
            )
        if not count:
            return
        length, trimmed = history.length - int(count), {}
        for link in self._changing:
            buffer, axis = buffers.get(link.input), link.token_axis
            if buffer is None or axis is None or buffer.shape[axis] < history.length:
                raise InputError(
                    f"The state {link.input!r} does not hold every token apart, so it cannot go "
                    "back. Call copy() at the point that you will want to return to."
                )
            if not (cache and cache.inputs.get(link.input) is buffer):
                size = length if link.growing_axis is not None else buffer.shape[axis]
                trimmed[link.input] = self.mover.take(buffer, None, (axis, length), size)
        history = history.part(slice(None), length)
        if cache:
            cache.forget_after(int(history.counts(1).min()))
        buffers = {**buffers, **trimmed} if trimmed else buffers
        self.contents = replace(contents, buffers=buffers, history=history)

    def reorder(self, given: Iterable[int]) -> None:
        contents, cache = self.intact(), self._cache
        count, history, buffers = self.rows(contents), contents.history, dict(contents.buffers)
        rows = _checked_rows(given, count)
        if np.array_equal(rows, np.arange(count)):
            return
        if self._changing and not self.batched:
            names = format_names(link.input for link in self._changing)
            raise InputError(f"{names} has no free batch axis. Export the model with one.")
        sources = np.arange(count) if contents.sources is None else contents.sources
        keeps_sources = np.array_equal(sources[rows], sources)
        in_cache = cache.inputs if cache and cache.holds(buffers) else {}
        for link in self._layout.links:
            buffer, axis = buffers.get(link.input), link.batch_axis
            stays = link.input in in_cache or (link.is_constant and keeps_sources)
            # Some exports fold the heads into the batch axis.
            if buffer and axis is not None and not stays and (each := buffer.shape[axis] // count):
                indices = (rows[:, None] * each + np.arange(each)).ravel()
                buffers[link.input] = self.mover.take(buffer, (axis, indices))
        kept = contents.kept
        for name, tensor in () if keeps_sources else contents.kept.items():
            if (axis := self._batch_axis_of(name)) is not None and tensor.shape[axis] == count:
                buffer = self.mover.take(buffer_of(tensor), (axis, rows))
                kept = {**kept, name: Tensor(self.model.device, buffer)}
        if cache and in_cache:
            self.contents = replace(contents, is_spoilt=len(rows) == count)
            cache.reorder(rows, history.counts(count))
            buffers = cache.inputs if len(in_cache) == len(buffers) else buffers | cache.inputs
        history = history.part(rows, history.length)
        self.contents = Contents(buffers, kept, history, contents.runs, sources[rows])

    def missing(self) -> list[Link]:
        """The links with no value yet. One whose input has a default starts from that."""
        names = self.model.signature.required - self.contents.buffers.keys()
        return [link for link in self._layout.links if link.input in names]

    def zeros(self, link: Link, shapes: Mapping[str, Shape]) -> Buffer:
        """A link's empty value, to suit inputs of these shapes. Raises InputError."""
        spec, dims = self.model.signature.feedable[link.input], link.empty_shape
        if dims is None or None in dims:
            what = "its rank" if dims is None else f"the size of axis {dims.index(None)}"
            raise InputError(
                f"The state {link.input!r} has shape {format_shape(spec.shape)}, and nothing "
                f"shows {what} before the first step. Give it with reset(initial=...)."
            )
        shape = [self._layout.evaluate(dim or 0, shapes) for dim in dims]
        return on_device(self.model, Buffer.from_array(np.zeros(shape, spec.dtype)))

    def held(self, state: Mapping[str, Buffer]) -> int:
        """The size of the longest growing axis."""
        links = (link for link in self.growing if link.input in state)
        return max([state[link.input].shape[link.growing_axis or 0] for link in links], default=0)

    def rows(self, contents: Contents) -> int:
        for link in self._layout.links:
            if link.batch_axis is not None and link.input in contents.buffers:
                dim = link.empty_shape[link.batch_axis] if link.empty_shape else None
                of_one_row = self._layout.evaluate(dim or 1, {}) or 1
                return contents.buffers[link.input].shape[link.batch_axis] // of_one_row
        for name, tensor in contents.kept.items():
            if (axis := self._batch_axis_of(name)) is not None:
                return tensor.shape[axis]
        if not contents.buffers:
            raise InputError("The state is empty, so it has no rows yet. Take a step first.")
        return 1

    def _check_names(self, initial: Feeds) -> None:
        linked = {link.output: link.input for link in self._layout.links}
        for name in initial:
            if name in linked and name not in linked.values():
                raise InputError(f"initial goes by inputs. Give {name!r} as {linked[name]!r}.")
            if name not in self.model.signature.feedable:
                advice = suggest(name, sorted(linked.values()))
                raise InputError(f"initial: the model has no input {name!r}. {advice}")

    def _uploaded(self, initial: Feeds) -> tuple[dict[str, Buffer], dict[str, Tensor]]:
        """Copies on the device: of the values for linked inputs, and of those for other inputs."""
        model, links, copies = self.model, self._layout.links, {}
        for name, value in model.reader.read(initial, required=set()).items():
            spec = model.signature.feedable[name]
            if not (isinstance(value, Buffer) and is_numeric_tensor(spec)):
                raise InputError(f"initial takes only tensors of numbers. Feed {name!r} to run.")
            copies[name] = on_device(model, value)
        state = {link.input: copies.pop(link.input) for link in links if link.input in copies}
        absent = [link for link in links if link.input not in state]
        constants = [link.input for link in absent if link.is_constant]
        if state and self._layout.flag and constants:
            raise InputError(
                f"initial lacks {format_names(constants)}, which only a first step would compute."
            )
        # Nothing in a step would notice that one layer holds fewer tokens than another.
        lengths = {state[k.input].shape[-2] for k in links if k.in_place and k.input in state}
        if lengths and (layers := [link.input for link in absent if link.in_place]):
            raise InputError(f"initial lacks {format_names(layers)}. Give the whole cache.")
        if len(lengths) > 1:
            raise InputError("initial gives the layers of the cache different lengths.")
        return state, {name: Tensor(model.device, buffer) for name, buffer in copies.items()}

    def _copied(self, links: Iterable[Link]) -> dict[str, Buffer]:
        """Copies of the part of each tensor that is in use."""
        contents, copies = self.contents, {}
        for link in links:
            if buffer := contents.buffers.get(link.input):
                used = (len(buffer.shape) - 2, contents.history.length) if link.in_place else None
                copies[link.input] = self.mover.take(buffer, tokens=used)
        return copies

    def _batch_axis_of(self, kept: str) -> int | None:
        """That of a kept input: the axis named as the state's batch is, or else a free first."""
        specs = self.model.signature.feedable
        if not (shape := specs[kept].shape):
            return None
        for link in self.batched[:1]:
            name = (specs[link.input].shape or ())[link.batch_axis or 0]
            if name is not None and name in shape:
                return shape.index(name)
            if name is not None and len(shape) == 1 and isinstance(shape[0], str):
                return None
        return None if isinstance(shape[0], int) else 0


def is_whole(value: object) -> bool:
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
