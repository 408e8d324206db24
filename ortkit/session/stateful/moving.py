"""Copying some rows and tokens of a state's tensor, without leaving its device."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from ortkit.device import Tensor, buffer_of
from ortkit.memory.buffer import Buffer
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import TensorSpec
from ortkit.model.source import ModelSource
from ortkit.options import Options
from ortkit.session.loaded import LoadedModel
from ortkit.session.loading import load
from ortkit.session.plan import plan_load


class Mover:
    """Providers copy only whole tensors, so off the host a graph of three nodes moves the parts."""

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
            self._graphs[key] = load(replace(plan, is_guarded=True))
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
