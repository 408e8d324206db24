"""Reading what a caller gives a state: the feeds of a step, and initial values."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ortkit._util.text import format_names, format_shape, suggest
from ortkit.analysis.state import Link, StateLayout
from ortkit.device import Tensor
from ortkit.errors import InputError
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import Shape
from ortkit.session.feeds import Checked, FeedReader, Feeds
from ortkit.session.loaded import LoadedModel
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful.storage import on_device, to_host


class StepReader:
    """Checks feeds against the inputs of the model that are not state."""

    def __init__(self, model: LoadedModel, layout: StateLayout, made: Collection[str]) -> None:
        """`made` are the inputs that the state can make, which a step need not be fed."""
        self._model, self._layout = model, layout
        self._state = {link.input for link in layout.links}
        self._linked = {link.output: link.input for link in layout.links}
        self._results = tuple(o for o in model.signature.outputs if o not in self._linked)
        self._feeds = self._requiring(model.signature.required - self._state - set(made))
        self._initial = self._requiring(())
        self._flags: dict[bool, dict[str, Any]] = {False: {}, True: {}}
        if flag := layout.flag:
            spec = model.signature.feedable[flag.name]
            for has_state, feeds in self._flags.items():
                value = flag.with_state == has_state
                feeds[flag.name] = np.full([1] * len(spec.shape or ()), value, spec.dtype)

    def feeds(self, feeds: Feeds, kept: Feeds, *, has_state: bool) -> dict[str, Checked]:
        """The feeds, completed by the branch flag and by the values that are `kept`."""
        if isinstance(feeds, Mapping):
            if not self._state.isdisjoint(feeds):
                raise InputError(
                    f"{format_names(name for name in feeds if name in self._state)} is state, so "
                    "it is not fed. Set it with reset(initial=...), or leave it out of `links`."
                )
            feeds = {**self._flags[has_state], **kept, **feeds}
        return self._feeds.read(feeds)

    def reads_state(self, feeds: Mapping[str, Any]) -> bool:
        """False for the step in which a merged decoder starts its caches."""
        flag = self._layout.flag
        return not flag or to_host(self._model, feeds[flag.name]).any() == flag.with_state

    def results(self, outputs: Iterable[str] | None) -> tuple[str, ...]:
        if outputs is None:
            return self._results
        names = self._model.signature.select(outputs)
        for name in self._linked.keys() & names:
            raise InputError(
                f"{name!r} is state. Read it as state.tensors[{self._linked[name]!r}]."
            )
        return tuple(names)

    def initial(self, initial: Feeds) -> tuple[dict[str, Buffer], dict[str, Tensor]]:
        """Copies on the device: of the values for linked inputs, and of those for other inputs."""
        model = self._model
        for name in initial if isinstance(initial, Mapping) else ():
            if name in self._linked and name not in self._state:
                raise InputError(
                    f"initial goes by inputs. Give {name!r} as {self._linked[name]!r}."
                )
            if name not in model.signature.feedable:
                advice = suggest(name, sorted(self._state))
                raise InputError(f"initial: the model has no input {name!r}. {advice}")
        copies = {}
        for name, value in self._initial.read(initial).items():
            if not (
                isinstance(value, Buffer) and is_numeric_tensor(model.signature.feedable[name])
            ):
                raise InputError(f"initial takes only tensors of numbers. Feed {name!r} to run.")
            copies[name] = on_device(model, value)
        state = {name: copies.pop(name) for name in self._state & copies.keys()}
        constants = [link.input for link in self._layout.links if link.is_constant]
        if state and self._layout.flag and (missing := [n for n in constants if n not in state]):
            raise InputError(
                f"initial lacks {format_names(missing)}, which only a first step would compute."
            )
        # Nothing in a step would notice that one layer holds fewer tokens than another.
        in_place = [link.input for link in self._layout.links if link.in_place]
        if 0 < len(missing := [n for n in in_place if n not in state]) < len(in_place):
            raise InputError(f"initial lacks {format_names(missing)}. Give the whole cache.")
        if len({state[name].shape[-2] for name in in_place if name in state}) > 1:
            raise InputError("initial gives the layers of the cache different lengths.")
        return state, {name: Tensor(model.device, buffer) for name, buffer in copies.items()}

    def empty(self, links: Iterable[Link], shapes: Mapping[str, Shape]) -> dict[str, Buffer]:
        """Zeros for these links, to suit inputs of these shapes. Raises InputError."""
        model, buffers = self._model, {}
        for link in links:
            spec, dims = model.signature.feedable[link.input], link.empty_shape
            if dims is None or None in dims:
                what = "its rank" if dims is None else f"the size of axis {dims.index(None)}"
                raise InputError(
                    f"The state {link.input!r} has shape {format_shape(spec.shape)}, and nothing "
                    f"shows {what} before the first step. Give it with reset(initial=...)."
                )
            shape = [self._layout.evaluate(dim or 0, shapes) for dim in dims]
            buffers[link.input] = on_device(model, Buffer.from_array(np.zeros(shape, spec.dtype)))
        return buffers

    def _requiring(self, names: Collection[str]) -> FeedReader:
        model, signature = self._model, copy.copy(self._model.signature)
        signature.required = set(names)
        signature.inputs = {n: s for n, s in signature.inputs.items() if n not in self._state}
        return FeedReader(signature, model.device, model.provider, model.stream)
