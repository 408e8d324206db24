"""The device memory that a state lies in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from ortkit.analysis.state import Link
from ortkit.device import Device, Tensor
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array, Element
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.session.loaded import LoadedModel

_BYTES = np.dtype(np.uint8)
_CACHE_LINE = 64
_VECTOR = 16  # bytes; some devices read whole ones
_GROWTH = 1.5  # so that a cache does not reallocate on every step
_FIRST_CAPACITY = 1024


def to_host(model: LoadedModel, buffer: Buffer) -> Array:
    """A read-only view if there can be one, and otherwise a copy."""
    return np.asarray(Tensor(model.device, buffer))


def on_device(model: LoadedModel, source: Buffer) -> Buffer:
    """A copy in new memory."""
    return model.provider.duplicate(model.device_id, source, model.stream)


class Blocks:
    """Grow-only memory for each linked output, whose front holds one tensor at a time."""

    def __init__(self, model: LoadedModel, elements: Mapping[str, Element]) -> None:
        self._model, self._elements = model, elements
        self._wholes: dict[str, Buffer] = {}
        self._shapes: Mapping[str, Shape] = {}
        self._fronts: dict[str, Buffer] = {}

    def shaped(self, shapes: Mapping[str, Shape]) -> Mapping[str, Buffer]:
        """A Buffer for each of these outputs: the same ones, while the shapes stay the same."""
        if shapes != self._shapes:
            self._make_room(shapes)
            wholes, elements = self._wholes, self._elements
            fronts = {o: _front(wholes[o], shape, elements[o]) for o, shape in shapes.items()}
            self._shapes, self._fronts = shapes, fronts
        return self._fronts

    def _make_room(self, shapes: Mapping[str, Shape]) -> None:
        specs = {}
        for output, shape in shapes.items():
            size, whole = self._elements[output].nbytes(shape), self._wholes.get(output)
            if whole is None or size > whole.shape[0]:
                size = size if whole is None else int(size * _GROWTH)
                specs[output] = TensorSpec((size + -size % _VECTOR,), _BYTES)
        if specs:
            self._wholes |= _allocate_together(self._model, specs)


class CacheTensor(Tensor):
    """A cache with room to spare, which tells `reset` how much of it is in use."""

    __slots__ = ("tokens",)

    def __init__(self, device: Device, buffer: Buffer, tokens: int) -> None:
        super().__init__(device, buffer)
        self.tokens = tokens


class InPlaceCache:
    """The caches that their operator appends to. Each is one buffer, with tokens on axis -2."""

    def __init__(self, model: LoadedModel, links: Sequence[Link], max_length: int | None) -> None:
        assert links[0].in_place
        self._model, self._links, self._max_length = model, links, max_length
        self._rule = links[0].in_place
        self._capacity = 0
        self.inputs: dict[str, Buffer] = {}
        self.targets: dict[str, Buffer] = {}
        """The same buffers, by output name."""

    def length_after(self, feeds: Mapping[str, Buffer]) -> int:
        source = feeds[self._rule.total_from]
        if self._rule.is_mask:
            return source.shape[-1]
        return int(to_host(self._model, source).max(initial=0))

    def with_full_mask(self, feeds: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
        """The feeds with the mask as long as the cache, so that all steps have one shape."""
        mask = feeds[self._rule.total_from]
        if not self._rule.ignores_padding or mask.storage is None:
            return feeds
        padded = np.zeros((mask.shape[0], self._capacity), mask.dtype)
        padded[:, : mask.shape[1]] = mask.storage
        return {**feeds, self._rule.total_from: Buffer.from_array(padded)}

    def make_room(self, state: Mapping[str, Buffer], length: int) -> None:
        """Have `inputs` hold what `state` does, with room for `length` tokens."""
        first = self._links[0].input
        if state[first] is self.inputs.get(first) and length <= self._capacity:
            return
        length = max(length, *(state[link.input].shape[-2] for link in self._links))
        capacity = max(self._capacity, self._capacity_for(length))
        sources = {link.input: state[link.input] for link in self._links}
        specs = {
            name: TensorSpec((*source.shape[:-2], capacity, source.shape[-1]), source.dtype)
            for name, source in sources.items()
        }
        is_reused = specs == {name: buffer.spec for name, buffer in self.inputs.items()}
        inputs = dict(self.inputs) if is_reused else _allocate_together(self._model, specs)
        for name, source in sources.items():
            _copy_to_front(self._model, source, inputs[name])
        self.targets = {link.output: inputs[link.input] for link in self._links}
        self._capacity, self.inputs = capacity, inputs

    def _capacity_for(self, length: int) -> int:
        wanted = self._max_length or max(_FIRST_CAPACITY, 1 << (length - 1).bit_length())
        return max(length, min(wanted, self._rule.positions or wanted))


def _allocate_together(model: LoadedModel, specs: Mapping[str, TensorSpec]) -> dict[str, Buffer]:
    """On the host, one block: only a large one gets huge pages, which make decoding quicker."""
    allocate = partial(model.provider.allocate, model.device_id)
    if not model.device.memory_info.host_readable:
        return {name: allocate(spec) for name, spec in specs.items()}
    sizes = (spec.nbytes + -spec.nbytes % _CACHE_LINE for spec in specs.values())
    *starts, end = accumulate(sizes, initial=0)
    whole = allocate(TensorSpec((end,), _BYTES))
    return {
        name: Buffer.from_address(whole.address + start, spec, whole, whole.memory)
        for (name, spec), start in zip(specs.items(), starts, strict=True)
    }


def _front(whole: Buffer, shape: Shape, element: Element) -> Buffer:
    if whole.storage is None or element.packed:
        spec = TensorSpec(shape, element.dtype)
        front = Buffer.from_address(whole.address, spec, whole, whole.memory)
        front.shared = False
        return front
    # This runs for every layer in every step, and takes a fifth of the time of the above.
    storage = np.ndarray(shape, element.dtype, whole.storage)
    return Buffer(shape, element, whole.memory, storage=storage)


def _copy_to_front(model: LoadedModel, source: Buffer, target: Buffer) -> None:
    if source.shape != target.shape:
        # Providers copy only whole tensors. Zeros, as a masked NaN would still spoil a sum.
        padded = np.zeros(target.shape, source.dtype)
        padded[..., : source.shape[-2], :] = to_host(model, source)
        source = Buffer.from_array(padded)
    model.provider.copy(source, target, model.stream)
