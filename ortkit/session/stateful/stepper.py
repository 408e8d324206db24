"""A state's contents, and the step from one to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from ortkit.analysis.state import Link, StateLayout
from ortkit.device import Tensor
from ortkit.errors import InputError, LimitError, RunError, ShapeError
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import element_of
from ortkit.memory.spec import Shape
from ortkit.session.feeds import Feeds
from ortkit.session.loaded import LoadedModel
from ortkit.session.replay import ReplayRunner
from ortkit.session.runner import Runner
from ortkit.session.signature import is_numeric_tensor
from ortkit.session.stateful import execution
from ortkit.session.stateful.feeding import StepReader
from ortkit.session.stateful.replaying import StepReplayer
from ortkit.session.stateful.storage import Blocks, CacheTensor, InPlaceCache, on_device


class _Contents(NamedTuple):
    """Replaced whole when a step succeeds, so that neither an error nor Ctrl-C leaves half."""

    buffers: Mapping[str, Buffer]
    """By input. Before the first step, only those that were given."""
    kept: Feeds
    length: int = 0
    steps: int = 0
    is_spoilt: bool = False


class Stepper:
    """All that an open State holds. A step under way keeps it, even if the State is closed."""

    def __init__(
        self,
        model: LoadedModel,
        runner: Runner,
        layout: StateLayout,
        max_length: int | None,
        replays: ReplayRunner | None,
    ) -> None:
        is_count = isinstance(max_length, Integral) and not isinstance(max_length, bool)
        if max_length is not None and not (is_count and max_length > 0):
            raise InputError(f"max_length must be a whole number from 1 up, not {max_length!r}.")
        self.layout, self._model = layout, model
        self._max_length = max_length = max_length and int(max_length)
        self._reader = StepReader(model, layout)
        self._contents = _Contents({}, {})
        self._is_lent = False

        signature = model.signature
        specs = (*signature.feedable.values(), *signature.outputs.values())
        binds = model.binds and all(map(is_numeric_tensor, specs)) and not signature.passed_through
        may_share = binds and not layout.flag
        shared = [link for link in layout.links if may_share and link.in_place]
        self._cache = InPlaceCache(model, shared, max_length) if shared else None
        starts_empty = [k for k in layout.links if k.input in signature.required]
        self._overwritten = [k for k in starts_empty if may_share and k.is_overwritten]
        shared = [*shared, *self._overwritten]
        self._alternating = [k for k in layout.links if not k.is_constant and k not in shared]
        self._growing = [link for link in self._alternating if link.growing_axis is not None]
        elements = {k.output: element_of(signature.outputs[k.output].dtype) for k in layout.links}
        self._blocks = (Blocks(model, elements), Blocks(model, elements))  # even and odd steps
        self._foreseeable = list(self._alternating) if binds else []
        self._links = {link.output: link for link in layout.links}
        self._changing = tuple(link.output for link in layout.links if not link.is_constant)

        self._executor: execution.Executor = execution.PlainExecutor(model, runner)
        if binds:
            in_place = frozenset(link.output for link in shared)
            self._executor = execution.BoundExecutor(model, in_place=in_place)
        self._replayer = StepReplayer(replays) if binds and replays else None

    @property
    def length(self) -> int:
        return self._contents.length

    def reset(self, initial: Feeds) -> None:
        buffers, kept = self._reader.initial(initial)
        given = [link for link in self.layout.links if link.input in buffers]
        roomy = {n: t.tokens for n, t in initial.items() if isinstance(t, CacheTensor)}
        length = _longest((link for link in given if link.input not in roomy), buffers)
        self._contents = _Contents(buffers, kept, max([length, *roomy.values()]))

    def tensors(self) -> dict[str, Tensor]:
        buffers, self._is_lent = dict(self._contents.buffers), True
        for link in self._missing(buffers):
            with suppress(InputError):  # only `initial` can give it a shape
                buffers |= self._reader.empty([link], {})
        device = self._model.device
        return {
            link.input: CacheTensor(device, buffer, self.length)
            if link.in_place
            else Tensor(device, buffer)
            for link in self.layout.links
            if (buffer := buffers.get(link.input))
        }

    def run(self, feeds: Feeds, outputs: Iterable[str] | None) -> dict[str, Any]:
        model, reader, before = self._model, self._reader, self._contents
        if before.is_spoilt:
            raise RunError("A step failed while it rewrote part of the cache. Call reset() first.")
        results = reader.results(outputs)
        fed: dict[str, Any] = reader.feeds(feeds, before.kept, has_state=bool(before.buffers))
        state = before.buffers
        if not before.steps:
            state = {**state, **reader.empty(self._missing(state), _shapes(fed, state))}
        if self._is_lent:
            model.wait_for(list(state.values()))
        if model.guard.is_needed:
            # A cache in place has the shape of its storage, which says nothing of its length.
            is_in_place = self._cache and before.steps and not self._alternating
            skips_state = is_in_place and not model.guard.reads_values
            model.guard.check(fed if skips_state else {**fed, **state})

        reads_state = reader.reads_state(fed)
        linked = self._changing if reads_state else tuple(self._links)
        targets = self._targets(fed, state, before.steps) if reads_state else {}
        step = execution.StateStep(fed, state, results, linked, targets, before.steps)
        length = before.length + 1
        if self._cache:
            length = self._checked(self._cache.length_after(fed))
            step = self._in_cache(step, self._cache, length)
        elif not self._growing:
            self._checked(length)
        # Tokens past the old length do no harm if the step fails. Overwritten ones do.
        if self._overwritten or (before.steps and length <= before.length):
            self._contents = before._replace(is_spoilt=True)

        given, after = self._take(step)
        if self._growing:
            grown = _longest(self._growing, after)
            length = self._checked(max(grown, length) if self._cache else grown)
        self._contents = _Contents(after, before.kept, length, before.steps + 1)
        return given

    def _in_cache(
        self, step: execution.StateStep, cache: InPlaceCache, length: int
    ) -> execution.StateStep:
        cache.make_room(step.state, length)
        if self._replayer and step.number and length == self.length + 1:
            step = step._replace(feeds=cache.with_full_mask(step.feeds))
        state, targets = {**step.state, **cache.inputs}, {**step.targets, **cache.targets}
        return step._replace(state=state, targets=targets)

    def _take(self, step: execution.StateStep) -> tuple[dict[str, Any], dict[str, Buffer]]:
        """The step's results, and the next state."""
        after = dict(step.state)
        for link in self._alternating:
            if link.output in step.targets:
                after[link.input] = step.targets[link.output]

        def run_plainly() -> dict[str, Any]:
            with self._model.exclusive():
                results, others = self._executor.run(step)
                after.update(self._stored(step, others))
            return results

        return self._replayer.run(step, run_plainly) if self._replayer else run_plainly(), after

    def _missing(self, state: Mapping[str, Buffer]) -> list[Link]:
        """The links with no value yet. One whose input has a default starts from that."""
        required = self._model.signature.required
        return [k for k in self.layout.links if k.input in required and k.input not in state]

    def _targets(
        self, fed: Mapping[str, Any], state: Mapping[str, Buffer], number: int
    ) -> dict[str, Buffer]:
        """Where the outputs should go, in the shapes that they are likely to have."""
        shapes = _shapes(fed, state) if self._growing else {}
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
                        length = self._checked(self.layout.evaluate(link.next_length, shapes))
                    except ShapeError:
                        continue
                    formula = link.next_length
                shape = (*shape[:axis], length, *shape[axis + 1 :])
            foreseen[link.output] = shape
        targets = dict(self._blocks[number % 2].shaped(foreseen))
        for link in self._overwritten:
            targets[link.output] = state[link.input]
        return targets

    def _stored(self, step: execution.StateStep, others: Mapping[str, Buffer]) -> dict[str, Buffer]:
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

    def _checked(self, length: int) -> int:
        if self._max_length and length > self._max_length:
            unit = "tokens" if self._growing or self._cache else "steps"
            raise LimitError(
                f"This step would make {length} {unit}, and max_length is {self._max_length}. "
                "Call reset(), or make a state with a larger max_length."
            )
        return length


def _shapes(*inputs: Mapping[str, Any]) -> dict[str, Shape]:
    return {n: v.shape for each in inputs for n, v in each.items() if isinstance(v, Buffer)}


def _longest(links: Iterable[Link], state: Mapping[str, Buffer]) -> int:
    sizes = [state[k.input].shape[k.growing_axis] for k in links if k.growing_axis is not None]
    return max(sizes, default=0)
