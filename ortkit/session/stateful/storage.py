"""The device memory that a state lies in, and copying its rows and tokens there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from onnx import TensorProto, helper

from ortkit.analysis.state import Link
from ortkit.device import Tensor, buffer_of
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array, Element
from ortkit.memory.spec import Shape, TensorSpec
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.session.loaded import LoadedModel
from ortkit.session.loading import load
from ortkit.session.plan import plan_load

_BYTES = np.dtype(np.uint8)
_CACHE_LINE = 64
_VECTOR = 16  # bytes; some devices read whole ones
_GROWTH = 1.5  # so that a cache does not reallocate on every step
_FIRST_CAPACITY = 1024


class Mover:
    """Copies rows and tokens. Providers copy only whole tensors, so a device runs a small graph."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._graphs: dict[tuple[int, int, int | None], LoadedModel] = {}

    def take(
        self,
        source: Buffer,
        rows: tuple[int, Array] | None = None,
        tokens: tuple[int, int] | None = None,
        size: int | None = None,
        into: Buffer | None = None,
    ) -> Buffer:
        """A copy of a part of `source`, in new memory or else `into` another buffer.

        Args:
            source: The tensor.
            rows: An axis, and the indices to take along it.
            tokens: An axis, and how many items to take from its front.
            size: The copy's size along that axis, if it is to be filled up with zeros. Unwritten
                memory would not do, as a NaN spoils a sum even where it is masked.
            into: Where to put the copy.
        """
        model, front, shape = self._model, list(source.shape), list(source.shape)
        if rows:
            shape[rows[0]] = len(rows[1])
        if tokens:
            front[tokens[0]] = min(tokens[1], source.shape[tokens[0]])
            shape[tokens[0]] = front[tokens[0]] if size is None else size
        is_whole = not rows and front == shape == list(source.shape)
        is_on_host = source.storage is not None and not source.element.packed
        if not (is_whole or is_on_host):
            if 0 in front or 0 in shape:
                source = Buffer.from_array(np.zeros(shape, source.dtype))
            else:
                source = self._on_device(source, rows, front, shape)
        into = into or model.provider.allocate(
            model.device_id, TensorSpec(tuple(shape), source.dtype)
        )
        if is_whole or not is_on_host:
            model.provider.copy(source, into, model.stream)
            return into
        part = source.read()[tuple(map(slice, front))]
        part = part[(slice(None),) * rows[0] + (rows[1],)] if rows else part
        if into.storage is None:
            padded = np.pad(part, [(0, a - b) for a, b in zip(shape, part.shape, strict=True)])
            model.provider.copy(Buffer.from_array(padded), into, model.stream)
            return into
        into.storage[tuple(map(slice, part.shape))] = part
        if tokens:
            into.storage[(slice(None),) * tokens[0] + (slice(front[tokens[0]], None),)] = 0
        return into

    def _on_device(
        self, source: Buffer, rows: tuple[int, Array] | None, front: list[int], shape: list[int]
    ) -> Buffer:
        model, rank = self._model, len(shape)
        axis, indices = rows or (None, np.zeros(0))
        key = (source.element.code, rank, axis)
        if key not in self._graphs:
            data = ModelSource("a copy of state", data=_graph(*key))
            options = Options(provider_options=model.options.provider_options, intra_threads=1)
            plan = plan_load(data, model.device, options, strict=False)
            # The rows have been checked, so the Gather needs no guard.
            self._graphs[key] = load(plan._replace(is_guarded=True))[1]
        extra = [0 if i == axis else shape[i] - front[i] for i in range(rank)]
        feeds = {
            "state": Tensor(model.device, source),
            "ends": np.array(front, np.int64),
            "pads": np.array([0] * rank + extra, np.int64),
        }
        if rows:
            feeds["rows"] = indices.astype(np.int32)
        model.wait_for([source])
        return buffer_of(self._graphs[key].run_tensors(feeds, None)["copy"])


def _graph(element: int, rank: int, row_axis: int | None) -> bytes:
    value, node = helper.make_tensor_value_info, helper.make_node
    inputs = [
        value("state", element, [None] * rank),
        value("ends", TensorProto.INT64, [rank]),
        value("pads", TensorProto.INT64, [2 * rank]),
    ]
    nodes = [node("Slice", ["state", "starts", "ends"], ["part"])]
    if row_axis is not None:
        inputs.append(value("rows", TensorProto.INT32, [None]))
        nodes.append(node("Gather", ["part", "rows"], ["chosen"], axis=row_axis))
    nodes.append(node("Pad", [nodes[-1].output[0], "pads"], ["copy"]))
    starts = helper.make_tensor("starts", TensorProto.INT64, [rank], [0] * rank)
    graph = helper.make_graph(nodes, "take", inputs, [value("copy", element, None)], [starts])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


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


class InPlaceCache:
    """The caches that their operator appends to, each [rows, heads, capacity, head size]."""

    def __init__(
        self, model: LoadedModel, mover: Mover, links: Sequence[Link], max_length: int | None
    ) -> None:
        assert links[0].in_place
        self._model, self._mover, self._links, self._max_length = model, mover, links, max_length
        self.rule = links[0].in_place
        self.capacity = 0
        self.inputs: dict[str, Buffer] = {}
        self.targets: dict[str, Buffer] = {}
        """The same buffers, by output name."""
        self._common = np.zeros((0, 0), np.intp)
        """For each two rows, how many of their first tokens are known to be equal."""

    def holds(self, state: Mapping[str, Buffer]) -> bool:
        first = self._links[0].input
        return first in self.inputs and state.get(first) is self.inputs[first]

    def with_full_mask(self, feeds: Mapping[str, Buffer]) -> Mapping[str, Buffer]:
        """The feeds with the mask as long as the cache, so that all steps have one shape."""
        mask = feeds[self.rule.total_from]
        if not self.rule.ignores_padding or mask.storage is None:
            return feeds
        padded = np.zeros((mask.shape[0], self.capacity), mask.dtype)
        padded[:, : mask.shape[1]] = mask.storage
        return {**feeds, self.rule.total_from: Buffer.from_array(padded)}

    def make_room(self, state: Mapping[str, Buffer], used: int, length: int) -> None:
        """Have `inputs` hold the first `used` tokens of `state`, with room for `length`."""
        if self.holds(state) and length <= self.capacity:
            return
        wanted = self._max_length or max(_FIRST_CAPACITY, 1 << (length - 1).bit_length())
        capacity = max(self.capacity, length, min(wanted, self.rule.positions or wanted))
        self._fill(state, None, used, capacity)
        self._common = np.zeros((state[self._links[0].input].shape[0],) * 2, np.intp)

    def forget_after(self, count: int) -> None:
        """Take note that steps will write over all but the first `count` tokens."""
        self._common = np.minimum(self._common, count)

    def reorder(self, rows: Array, counts: Array) -> None:
        """`counts` has each old row's number of tokens."""
        common, used = self._common.copy(), int(counts.max())
        np.fill_diagonal(common, counts)
        buffers = list(self.inputs.values())
        if len(rows) != len(counts):
            self._fill(self.inputs, rows, used, self.capacity)
        elif buffers[0].storage is None:  # at the same addresses, which a captured graph holds
            for buffer in buffers:
                self._mover.take(buffer, (0, rows), (2, used), self.capacity, into=buffer)
        else:
            # Beams share most of their past, so only the tokens since they parted are moved.
            moved = np.flatnonzero(rows != np.arange(len(rows)))
            sources = rows[moved]
            part = slice(common[moved, sources].min(), used)
            for buffer in buffers:
                array = buffer.read()
                array[moved, :, part] = array[sources, :, part]
        self._common = common[rows[:, None], rows]

    def _fill(
        self, state: Mapping[str, Buffer], rows: Array | None, used: int, capacity: int
    ) -> None:
        specs = {}
        for link in self._links:
            count, heads, _, size = (source := state[link.input]).shape
            shape = (count if rows is None else len(rows), heads, capacity, size)
            specs[link.input] = TensorSpec(shape, source.dtype)
        is_reused = specs == {name: buffer.spec for name, buffer in self.inputs.items()}
        inputs = dict(self.inputs) if is_reused else _allocate_together(self._model, specs)
        for name, buffer in inputs.items():
            chosen = None if rows is None else (0, rows)
            self._mover.take(state[name], chosen, (2, used), capacity, into=buffer)
        self.targets = {link.output: inputs[link.input] for link in self._links}
        self.capacity, self.inputs = capacity, inputs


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
