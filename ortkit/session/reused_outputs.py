"""The output buffers of a Binding or a Scratchpad, which must be sized before the model runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from ortkit._util.memo import Memo
from ortkit._util.text import format_shape
from ortkit.errors import InputError, RunError, TensorError
from ortkit.memory.buffer import Buffer
from ortkit.memory.spec import HOST_MEMORY, Shape, TensorSpec
from ortkit.runtime import RunControl
from ortkit.session.bound_run import BoundRun
from ortkit.session.buffer_cache import BufferCache
from ortkit.session.feeds import Buffers, ShapesKey, shapes_of
from ortkit.session.loaded import LoadedModel


class ReusedOutputs:
    """Sizes come from earlier runs, declarations or inference. A wrong one costs a run, once."""

    def __init__(
        self, model: LoadedModel, names: Sequence[str], given: Buffers, cache: BufferCache | None
    ) -> None:
        """Outputs that are not `given` lie in a Scratchpad's `cache`, or else on the device."""
        self.buffers = dict(given)
        places = dict.fromkeys(names, HOST_MEMORY if cache else model.device.memory_info)
        self.bound = BoundRun(model, places, fixed=cache is None)
        self._model, self._given, self._cache = model, given, cache
        self._specs = {name: model.signature.outputs[name] for name in names}
        self._seen: Memo[ShapesKey, dict[str, Shape]] = Memo()
        self._guesses: dict[str, Shape] = {}
        self._misdeclared: set[str] = set()
        self._misinferred: set[str] = set()
        # The runtime never writes a bound output that is also an input.
        self._unbindable = set(model.signature.passed_through)

    def foresee(self, inputs: ShapesKey) -> None:
        """Give each output a buffer of the shape that it is likely to have for these inputs."""
        known = {**self._declared(inputs), **self._seen.get(inputs, {})}
        names = self._specs.keys() - self._given.keys() - self._unbindable
        if unknown := names - known.keys() - self._misinferred:
            inferred = self._model.inferred.predict(inputs)
            known |= {name: inferred[name] for name in unknown & inferred.keys()}
        self.buffers, self._guesses = dict(self._given), {}
        for name in names & known.keys():
            with suppress(TensorError):  # a guess that is too large to allocate is likely wrong
                self.buffers[name] = self._allocate(name, known[name])
                self._guesses[name] = known[name]

    def run(self, inputs: Buffers, control: RunControl = None) -> bool:
        """Fill `buffers`. Returns whether the runtime wrote them all itself, with no copy."""
        shapes = shapes_of(inputs)
        seen = self._seen.get(shapes, {})
        targets = {
            name: buffer
            for name, buffer in self.buffers.items()
            if name not in self._unbindable and self._specs[name].admits(buffer.shape)
            # The runtime lets either of these pass for the other, so a wrong guess would go unseen.
            if buffer.shape not in ((), (1,)) or seen.get(name) == buffer.shape
        }
        if others := self.bound.run(inputs, targets, control):
            actual = self._learn(shapes, others)
            if all(actual.get(name) == target.shape for name, target in targets.items()):
                self._unbindable.update(targets)  # they fit, and the runtime still refused them
            self.store(others)
        self._guesses = {}
        return not others

    def store(self, results: Buffers) -> None:
        """Copy results into `buffers`."""
        for name in results.keys() & self._given.keys():
            _check_fits(name, self._given[name].shape, results[name].shape)
        for name, result in results.items():
            if name not in self.buffers or self.buffers[name].shape != result.shape:
                if self._cache and name in self._guesses:  # which may have been far too large
                    self._cache.drop(name)
                self.buffers[name] = self._allocate(name, result.shape)
            self._model.provider.copy(result, self.buffers[name], self._model.stream)

    def check_given(self, inputs: Buffers, upload: Callable[[], object]) -> None:
        """Refuse a buffer of the wrong shape. A declared shape can be wrong, so a run decides."""
        declared, actual = self._declared(shapes := shapes_of(inputs)), {}
        doubted = {
            name: shape
            for name, shape in shapes_of(self._given)
            if declared.get(name, shape) != shape or not self._specs[name].admits(shape)
        }
        if doubted:
            with suppress(RunError):
                upload()
                actual = self._learn(shapes, self.bound.run(inputs, {}))
        for name, shape in doubted.items():
            _check_fits(name, shape, actual.get(name, declared.get(name, self._specs[name].shape)))

    def _declared(self, inputs: ShapesKey) -> dict[str, Shape]:
        """The outputs whose every dim is fixed, or named after an input's."""
        sizes: dict[int | str | None, int] = {}
        for name, shape in inputs:
            dims = zip(self._model.signature.feedable[name].shape or (), shape, strict=False)
            sizes.update((dim, size) for dim, size in dims if isinstance(dim, str))
        return {
            name: tuple(dim if isinstance(dim, int) else sizes[dim] for dim in spec.shape)
            for name, spec in self._specs.items()
            if spec.shape is not None
            and name not in self._misdeclared
            and all(isinstance(dim, int) or dim in sizes for dim in spec.shape)
        }

    def _learn(self, inputs: ShapesKey, allocated: Buffers) -> dict[str, Shape]:
        """Take note of the shapes that the runtime allocated, and return them."""
        declared, seen = self._declared(inputs), self._seen.get(inputs, {})
        actual = dict(shapes_of(allocated))
        for name, shape in actual.items():
            if seen.get(name, shape) != shape:  # so it depends on values, or on chance
                self._unbindable.add(name)
            elif declared.get(name, shape) != shape:
                self._misdeclared.add(name)
            elif self._guesses.get(name, shape) != shape:
                self._misinferred.add(name)
        self._seen[inputs] = seen | actual
        return actual

    def _allocate(self, name: str, shape: Shape) -> Buffer:
        model, spec = self._model, TensorSpec(shape, self._specs[name].dtype)
        if self._cache:
            return self._cache.carve(name, spec)
        return model.provider.allocate(model.device_id, spec)


def _check_fits(name: str, given: Shape, needed: tuple[int | str | None, ...] | None) -> None:
    if given != needed:
        raise InputError(
            f"Output {name!r} has shape {format_shape(needed)}, and its buffer has "
            f"{format_shape(given)}. Pass one that fits, or leave it out of `out`."
        )
