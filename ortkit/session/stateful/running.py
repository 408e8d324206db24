"""One run of a model with state: choosing where the next state goes, and running into there."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ortkit.analysis.state import StateLayout
from ortkit.device import Tensor, buffer_of
from ortkit.errors import ShapeError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array, element_of
from ortkit.memory.spec import HOST_MEMORY
from ortkit.session.bound_run import BoundRun
from ortkit.session.feeds import Buffers, tensor_shapes
from ortkit.session.replay import Graphs, ReplayRunner
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful.catalog import StateCatalog
from ortkit.session.stateful.storage import Blocks, InPlaceCache, on_device, to_host

# A result that is not copied keeps the runtime's whole arena alive.
_MOST_BYTES_COPIED = 2**20


class Step(NamedTuple):
    feeds: Mapping[str, Any]
    """Checked: a Buffer for each tensor."""
    results: tuple[str, ...]
    """The outputs to bring to the host."""
    rows: int
    tokens: int
    """How many it adds to each row."""
    real: Array | None
    """Which of those are not padding. None if all are."""
    reads_state: bool
    """False for the step in which a merged decoder starts its caches."""

    def with_arrays(self, arrays: Mapping[str, Array]) -> Step:
        buffers = {name: Buffer.from_array(array) for name, array in arrays.items()}
        return self._replace(feeds={**self.feeds, **buffers})


class StepRunner:
    """State that is not updated in place alternates between two buffers, on even and odd runs.

    Under `capture_graph`, a state therefore has two graphs, or one if it is in place. Capturing or
    checking one executes a step several times, which does not advance the state: a step writes
    other buffers than it reads, or writes the same tokens to the same places in its cache.
    """

    def __init__(self, catalog: StateCatalog, layout: StateLayout, max_length: int | None) -> None:
        self.layout, self.max_length = layout, max_length
        model, runner = catalog.model, catalog.runner
        self._model, self._runner = model, runner
        signature, links = model.signature, layout.links
        specs = (*signature.feedable.values(), *signature.outputs.values())
        binds = model.binds and all(map(is_numeric_tensor, specs)) and not signature.passed_through
        shared = links if binds and not layout.flag else ()
        appended = [link for link in shared if link.in_place]
        self.cache = InPlaceCache(model, catalog.mover, appended, max_length) if appended else None
        self.overwritten = [k for k in shared if k.is_overwritten and k.input in signature.required]
        self._in_place = frozenset(link.output for link in (*appended, *self.overwritten))
        self._changing = tuple(link.output for link in links if not link.is_constant)
        self._links = {link.output: link for link in links}
        self.alternating = [self._links[o] for o in self._changing if o not in self._in_place]
        self.foreseeable = list(self.alternating) if binds else []
        """Those whose next shape has never been guessed wrong."""
        elements = {k.output: element_of(signature.outputs[k.output].dtype) for k in links}
        self.blocks = (Blocks(model, elements), Blocks(model, elements))
        self.binds = binds
        self.replays = runner if binds and isinstance(runner, ReplayRunner) else None
        self._graphs: Graphs = {}
        self._bound: dict[int, tuple[Hashable, BoundRun]] = {}

    def check(self, fed: Mapping[str, Any], state: Buffers, number: int) -> None:
        limits = self._model.limits
        if limits.is_needed:
            # A cache in place has the shape of its storage, which says nothing of its length.
            is_in_place = self.cache and number and not self.alternating
            limits.check(fed if is_in_place and not limits.reads_values else {**fed, **state})

    def length_in(self, fed: Mapping[str, Any]) -> int:
        """The length that the feeds give a cache in place, if no input is known to be tokens."""
        if not self.cache:
            return 0
        source = fed[self.cache.rule.total_from]
        is_mask = len(source.shape) == 2
        return int(source.shape[1] if is_mask else to_host(self._model, source).max(initial=0))

    def run(
        self, step: Step, state: Buffers, number: int, length: int
    ) -> tuple[dict[str, Any], Buffers]:
        """The results and the next state, which will hold `length` tokens."""
        fed, cache, turn = step.feeds, self.cache, number % 2
        targets = self._targets(fed, state, turn) if step.reads_state else {}
        if cache:
            used = length - step.tokens if self.layout.tokens.new else length
            cache.make_room(state, used, length)
            state, targets = {**state, **cache.inputs}, targets | cache.targets
            if self.replays and number and step.tokens == 1:
                fed = cache.with_full_mask(fed)
        linked = self._changing if step.reads_state else tuple(self._links)
        inputs, after = {**fed, **state}, dict(state)
        after.update((k.input, targets[k.output]) for k in self.alternating if k.output in targets)

        def run_plainly() -> dict[str, Any]:
            with self._model.exclusive():
                if self.binds:
                    results, others = self._run_bound(inputs, step.results, linked, targets, turn)
                else:
                    results, others = self._run_unbound(inputs, step.results, linked)
                after.update(self._stored(others, targets, turn))
            return results

        if self.replays and len(targets) == len(linked):
            results = self.replays.run_step(
                self._graphs, fed, state, targets, step.results, run_plainly
            )
        else:
            if self.replays:
                self._model.plain_runs.count()
            results = run_plainly()
        return results, cache.inputs if cache and len(cache.inputs) == len(after) else after

    def _run_bound(
        self,
        inputs: Buffers,
        names: tuple[str, ...],
        linked: tuple[str, ...],
        targets: Buffers,
        turn: int,
    ) -> tuple[dict[str, Any], Buffers]:
        """Even and odd runs have a binding each, so a state of fixed shape is bound only once."""
        turn, ports = turn if self.alternating else 0, (frozenset(inputs), names, linked)
        if turn not in self._bound or self._bound[turn][0] != ports:
            places = dict.fromkeys(names, HOST_MEMORY)
            places |= dict.fromkeys(linked, self._model.device.memory_info)
            self._bound[turn] = ports, BoundRun(self._model, places)
        others = self._bound[turn][1].run(inputs, targets, in_place=self._in_place)
        results = {}
        for name in names:
            array = others.pop(name).read()
            results[name] = array.copy() if array.nbytes <= _MOST_BYTES_COPIED else array
        return results, others

    def _run_unbound(
        self, inputs: Mapping[str, Any], names: tuple[str, ...], linked: tuple[str, ...]
    ) -> tuple[dict[str, Any], Buffers]:
        """For a model with strings, sequences or Python kernels, which no binding can serve."""
        feeds = {
            name: Tensor(self._model.device, value) if isinstance(value, Buffer) else value
            for name, value in inputs.items()
        }
        given = self._runner.run_tensors(feeds, names + linked)
        results = {name: _as_arrays(given[name]) for name in names}
        return results, {name: buffer_of(given[name]) for name in linked}

    def _targets(self, fed: Mapping[str, Any], state: Buffers, turn: int) -> dict[str, Buffer]:
        """Where the outputs should go, in the shapes that they are likely to have."""
        foreseen, formula, length = {}, None, 0
        for link in self.foreseeable:
            if link.input not in state:
                continue
            shape, axis = state[link.input].shape, link.growing_axis
            if axis is not None:
                if link.next_length is None:
                    continue
                if link.next_length is not formula:  # most caches share one
                    try:
                        shapes = tensor_shapes({**fed, **state})
                        length = self.layout.evaluate(link.next_length, shapes)
                    except ShapeError:
                        continue
                    formula = link.next_length
                shape = (*shape[:axis], length, *shape[axis + 1 :])
            foreseen[link.output] = shape
        overwritten = {link.output: state[link.input] for link in self.overwritten}
        return {**self.blocks[turn].shaped(foreseen), **overwritten}

    def _stored(self, others: Buffers, targets: Buffers, turn: int) -> Buffers:
        """The outputs that the runtime allocated, by input, in memory that it will not reuse."""
        model, after = self._model, {}
        for output, buffer in others.items():
            link, target = self._links[output], targets.get(output)
            if link.is_constant:
                after[link.input] = on_device(model, buffer)
                continue
            if target is None or target.shape != buffer.shape:
                if target is not None and link in self.foreseeable:  # a wrong guess costs a run
                    self.foreseeable.remove(link)
                target = self.blocks[turn].shaped({output: buffer.shape})[output]
            model.provider.copy(buffer, target, model.stream)
            after[link.input] = target
        return after


def _as_arrays(result: Any) -> Any:
    if isinstance(result, list):
        return list(map(_as_arrays, result))
    return result.to_numpy() if isinstance(result, Tensor) else result
