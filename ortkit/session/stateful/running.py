"""One run of a model with state: choosing where the next state goes, and running into there."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from ortkit.analysis.state import StateLayout
from ortkit.device import Tensor, buffer_of
from ortkit.errors import ShapeError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import element_of
from ortkit.memory.spec import HOST_MEMORY
from ortkit.runtime import NativeBinding
from ortkit.session.bound_run import BoundRun
from ortkit.session.feeds import tensor_shapes
from ortkit.session.loaded import LoadedModel, Runner
from ortkit.session.replay import ReplayRunner, Resident
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.storage import Blocks, InPlaceCache, on_device, to_host

_MOST_WITHOUT_A_GRAPH = 4
# A result that is not copied keeps the runtime's whole arena alive.
_MOST_BYTES_COPIED = 2**20


class StateStep(NamedTuple):
    feeds: Mapping[str, Any]
    """Checked: a Buffer for each tensor."""
    state: Mapping[str, Buffer]
    """By input."""
    results: tuple[str, ...]
    """The outputs to bring to the host."""
    linked: tuple[str, ...]
    """The outputs to leave on the device."""
    targets: Mapping[str, Buffer]
    """Where those of `linked` whose shapes are foreseen should go."""
    number: int


class StepReplayer:
    """A state has a graph for its even steps and one for its odd steps, or one if it is in place.

    A capture or a check executes a step several times, which does not advance the state: a step
    writes other buffers than it reads, or writes the same tokens to the same places in its cache.
    """

    def __init__(self, runner: ReplayRunner) -> None:
        self._runner = runner
        self._residents: dict[Hashable, Resident] = {}

    def run(self, step: StateStep, run_plainly: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if len(step.targets) < len(step.linked):
            self._runner.count_plain_run()
            return run_plainly()
        arrays = {
            name: buffer.storage
            for name, buffer in step.feeds.items()
            if buffer.storage is not None and buffer.element.in_numpy
        }
        inputs = {name: buffer for name, buffer in step.feeds.items() if name not in arrays}
        inputs |= step.state
        key = (*inputs.values(), *step.targets.values())
        if key not in self._residents:
            self._forget_the_oldest()
            self._residents[key] = Resident(inputs, step.targets)
        return self._runner.run_on(self._residents[key], arrays, step.results, run_plainly)

    def _forget_the_oldest(self) -> None:
        unused = [key for key, resident in self._residents.items() if not resident.graphs]
        for key in unused[:-_MOST_WITHOUT_A_GRAPH]:
            del self._residents[key]


class StepRunner:
    """State that is not updated in place alternates between two buffers, on even and odd runs."""

    def __init__(
        self,
        model: LoadedModel,
        runner: Runner,
        catalog: StateCatalog,
        layout: StateLayout,
        max_length: int | None,
    ) -> None:
        self._model, self._plain, self._layout = model, runner, layout
        signature, links = model.signature, layout.links
        specs = (*signature.feedable.values(), *signature.outputs.values())
        binds = model.binds and all(map(is_numeric_tensor, specs)) and not signature.passed_through
        may_share = binds and not layout.flag
        appended = [link for link in links if may_share and link.in_place]
        self.cache = InPlaceCache(model, catalog.mover, appended, max_length) if appended else None
        starts_empty = [link for link in links if link.input in signature.required]
        self._overwritten = [link for link in starts_empty if may_share and link.is_overwritten]
        self.overwrites = bool(self._overwritten)
        self._in_place = frozenset(link.output for link in (*appended, *self._overwritten))
        self._changing = tuple(link.output for link in links if not link.is_constant)
        self._links = {link.output: link for link in links}
        self._alternating = [self._links[o] for o in self._changing if o not in self._in_place]
        self._foreseeable = list(self._alternating) if binds else []
        elements = {k.output: element_of(signature.outputs[k.output].dtype) for k in links}
        self._blocks = (Blocks(model, elements), Blocks(model, elements))
        self._binds = binds
        self._bound: dict[int, tuple[Hashable, BoundRun]] = {}
        self._replayer = StepReplayer(catalog.replays) if binds and catalog.replays else None
        self.packs, self._max_length = layout.tokens.packs, max_length or math.inf
        self._can_bind_once = binds and model.native.only_on_cpu and model.native.unguarded

    @property
    def most_tokens(self) -> float:
        """The length up to which steps need neither more room nor an error."""
        return min(self.cache.capacity, self._max_length) if self.cache else self._max_length

    def can_repeat(self, state: Mapping[str, Buffer], length: int) -> bool:
        """Whether the next state's shapes are known, for a step that adds one token or none."""
        if not self._can_bind_once or self._replayer or self.overwrites:
            return False
        if self.cache:
            return not self._alternating
        return self._foreseeable == self._alternating and all(
            link.growing_axis is None
            or (not link.is_window and state[link.input].shape[link.growing_axis] == length)
            for link in self._alternating
        )

    def bind_next(
        self, native: NativeBinding, state: Mapping[str, Buffer], number: int
    ) -> dict[str, Buffer]:
        """Bind a state that `can_repeat`, and the buffers of the next, which are returned."""
        shapes, inputs, outputs, after = {}, {}, {}, dict(state)
        for link in self._alternating:
            shape, axis = state[link.input].shape, link.growing_axis
            if axis is not None:
                shape = (*shape[:axis], shape[axis] + 1, *shape[axis + 1 :])
            shapes[link.output] = shape
        targets = self._blocks[number % 2].shaped(shapes)
        for link in self._alternating:
            after[link.input] = target = targets[link.output]
            inputs[link.input], outputs[link.output] = state[link.input].value, target.value
        native.bind_all(inputs, outputs)
        return after

    def check(self, fed: Mapping[str, Any], state: Mapping[str, Buffer], number: int) -> None:
        guard = self._model.guard
        if guard.is_needed:
            # A cache in place has the shape of its storage, which says nothing of its length.
            is_in_place = self.cache and number and not self._alternating
            guard.check(fed if is_in_place and not guard.reads_values else {**fed, **state})

    def length_in(self, fed: Mapping[str, Any]) -> int:
        """The length that the feeds give a cache in place, if no input is known to be tokens."""
        if not self.cache:
            return 0
        source = fed[self.cache.rule.total_from]
        is_mask = len(source.shape) == 2
        return int(source.shape[1] if is_mask else to_host(self._model, source).max(initial=0))

    def run(
        self,
        fed: Mapping[str, Any],
        state: Mapping[str, Buffer],
        names: tuple[str, ...],
        reads_state: bool,
        number: int,
        length: int,
        count: int,
    ) -> tuple[dict[str, Any], Mapping[str, Buffer]]:
        """The results and the next state, for a run that adds `count` tokens to make `length`."""
        targets, cache = self._targets(fed, state, number) if reads_state else {}, self.cache
        if cache:
            cache.make_room(state, length - count if self._layout.tokens.new else length, length)
            state, targets = {**state, **cache.inputs}, targets | cache.targets
            if self._replayer and number and count == 1:
                fed = cache.with_full_mask(fed)
        linked = self._changing if reads_state else tuple(self._links)
        step = StateStep(fed, state, names, linked, targets, number)
        after = dict(state)
        for link in self._alternating:
            if link.output in targets:
                after[link.input] = targets[link.output]

        def run_plainly() -> dict[str, Any]:
            with self._model.exclusive():
                results, others = self._run_bound(step) if self._binds else self._run_unbound(step)
                after.update(self._stored(step, others))
            return results

        results = self._replayer.run(step, run_plainly) if self._replayer else run_plainly()
        return results, cache.inputs if cache and len(cache.inputs) == len(after) else after

    def _run_bound(self, step: StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
        """Even and odd runs have a binding each, so a state of fixed shape is bound only once."""
        turn = step.number % 2 if self._alternating else 0
        names = (frozenset(step.feeds), len(step.state), step.results, step.linked)
        if turn not in self._bound or self._bound[turn][0] != names:
            places = dict.fromkeys(step.results, HOST_MEMORY)
            places |= dict.fromkeys(step.linked, self._model.device.memory_info)
            self._bound[turn] = names, BoundRun(self._model, places)
        inputs = {**step.feeds, **step.state}
        others = self._bound[turn][1].run(inputs, step.targets, in_place=self._in_place)
        results = {}
        for name in step.results:
            array = others.pop(name).read()
            results[name] = array.copy() if array.nbytes <= _MOST_BYTES_COPIED else array
        return results, others

    def _run_unbound(self, step: StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
        """For a model with strings, sequences or Python kernels, which no binding can serve."""
        feeds = {
            name: Tensor(self._model.device, value) if isinstance(value, Buffer) else value
            for name, value in {**step.feeds, **step.state}.items()
        }
        given = self._plain.run_tensors(feeds, step.results + step.linked)
        results = {name: _as_arrays(given[name]) for name in step.results}
        return results, {name: buffer_of(given[name]) for name in step.linked}

    def _targets(
        self, fed: Mapping[str, Any], state: Mapping[str, Buffer], number: int
    ) -> dict[str, Buffer]:
        """Where the outputs should go, in the shapes that they are likely to have."""
        foreseen, formula, length = {}, None, 0
        for link in self._foreseeable:
            if link.input not in state:
                continue
            shape, axis = state[link.input].shape, link.growing_axis
            if axis is not None:
                if link.next_length is None:
                    continue
                if link.next_length is not formula:  # most caches share one
                    try:
                        shapes = tensor_shapes({**fed, **state})
                        length = self._layout.evaluate(link.next_length, shapes)
                    except ShapeError:
                        continue
                    formula = link.next_length
                shape = (*shape[:axis], length, *shape[axis + 1 :])
            foreseen[link.output] = shape
        targets = dict(self._blocks[number % 2].shaped(foreseen))
        for link in self._overwritten:
            targets[link.output] = state[link.input]
        return targets

    def _stored(self, step: StateStep, others: Mapping[str, Buffer]) -> dict[str, Buffer]:
        """The outputs that the runtime allocated, by input, in memory that it will not reuse."""
        model, after = self._model, {}
        for output, buffer in others.items():
            link, target = self._links[output], step.targets.get(output)
            if link.is_constant:
                after[link.input] = on_device(model, buffer)
                continue
            if target is None or target.shape != buffer.shape:
                if target is not None and link in self._foreseeable:  # a wrong guess costs a run
                    self._foreseeable.remove(link)
                target = self._blocks[step.number % 2].shaped({output: buffer.shape})[output]
            model.provider.copy(buffer, target, model.stream)
            after[link.input] = target
        return after


def _as_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_arrays, result))
    return result.to_numpy() if isinstance(result, Tensor) else result
