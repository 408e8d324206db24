"""A model's graph, indexed for tracing values through it. Weights are known by shape only."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from ortkit.model.skim import MOST_VALUES_KEPT, skim_model
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError

_CARRIES_CONSTANT = {"Identity", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear"}


class Graph:
    """The nodes of a model, subgraphs included, looked up by the values that they touch."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, onnx.TensorProto] = {}
        self._producers: dict[str, onnx.NodeProto] = {}
        self._readers: defaultdict[str, list[tuple[onnx.NodeProto, int]]] = defaultdict(list)
        for graph in graphs_within(model.graph):
            self._constants.update(_constants(graph))
            for node in graph.node:
                for each in (node, *_links_into_body(node)):
                    self._add(each)
        self.inputs = {
            value.name: value.type
            for value in model.graph.input
            if value.name not in self._constants
        }

    def readers(self, value: str) -> list[tuple[onnx.NodeProto, int]]:
        """The nodes that read `value`, each with the position at which it does."""
        return self._readers.get(value, [])

    def producer(self, value: str) -> onnx.NodeProto | None:
        return self._producers.get(value)

    def constant_shape(self, value: str) -> tuple[int, ...] | None:
        """The shape of a constant, even one that is cast, dequantised or transposed first."""
        value = self._origin(value)
        if value in self._constants:
            return tuple(self._constants[value].dims)
        node = self.producer(value)
        if node is None:
            return None
        if node.op_type == "Transpose" and (shape := self.constant_shape(node.input[0])):
            return tuple(shape[axis] for axis in attribute(node, "perm", range(len(shape))[::-1]))
        if node.op_type == "ConstantOfShape":
            return self.integers(node.input[0])
        return None

    def constant(self, value: str) -> NDArray[Any] | None:
        """The contents of a small constant."""
        tensor = self._constants.get(self._origin(value))
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return None
        is_small = math.prod(tensor.dims) <= MOST_VALUES_KEPT
        return onnx.numpy_helper.to_array(tensor) if is_small else None

    def integers(self, value: str) -> tuple[int, ...] | None:
        """The contents of a small constant, flattened, if they are all whole numbers."""
        array = self.constant(value)
        if array is None or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
            return None
        whole = tuple(int(number) for number in array.flat)
        return whole if np.array_equal(whole, array.ravel()) else None

    def _origin(self, value: str) -> str:
        while (node := self.producer(value)) and node.op_type in _CARRIES_CONSTANT:
            value = node.input[0]
        return value

    def _add(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        for slot, name in enumerate(node.input):
            self._readers[name].append((node, slot))
        # A body may reuse an outer name. The first producer wins, so tracing back cannot loop.
        for name in node.output:
            if name and name not in self._readers:
                self._producers.setdefault(name, node)


def read_graph(source: ModelSource, *, inline: bool = True) -> Graph | None:
    """The graph of a model, or None where there is none to read, as in an .ort file."""
    if source.is_ort_format:
        return None
    try:
        model = skim_model(source)
    except (DecodeError, MalformedError):
        return None
    return Graph(_inline_functions(model) if inline else model)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for each in node.attribute:
        if each.name == name:
            return onnx.helper.get_attribute_value(each)
    return default


def operand(node: onnx.NodeProto, slot: int) -> str:
    """The name of a node's input, or "" if it was left out."""
    return str(node.input[slot]) if slot < len(node.input) else ""


def graphs_within(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for each in node.attribute:
            if each.type == onnx.AttributeProto.GRAPH:
                yield from graphs_within(each.g)


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Every tensor whose values are in another file, in bodies and functions too."""
    tensors = [*_tensors_in(model.graph)]
    tensors += [tensor for each in model.functions for tensor in _attribute_tensors(each.node)]
    return [tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL]


def move_external_data(model: onnx.ModelProto, locations: Mapping[str, str]) -> None:
    """Change the names of the files that its tensors point to."""
    for tensor in external_tensors(model):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = locations.get(entry.value, entry.value)


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _attribute_tensors(graph.node)


def _attribute_tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for each in (each for node in nodes for each in node.attribute):
        yield from (each.t, *each.tensors, each.sparse_tensor.values, each.sparse_tensor.indices)
        if each.type == onnx.AttributeProto.GRAPH:
            yield from _tensors_in(each.g)


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for tensor in graph.initializer:
        yield tensor.name, tensor
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute:
            value = onnx.helper.get_attribute_value(node.attribute[0])
            if isinstance(value, onnx.TensorProto):
                yield node.output[0], value
            elif node.attribute[0].name.startswith(("value_int", "value_float")):
                yield node.output[0], onnx.numpy_helper.from_array(np.array(value))


def _links_into_body(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Stand-in nodes that join a loop's inputs to the names that its body gives them."""
    if node.op_type in ("Loop", "Scan") and (body := attribute(node, "body")):
        skipped = 2 if node.op_type == "Loop" else 0  # the trip count and the condition
        for outer, inner in list(zip(node.input, body.input, strict=False))[skipped:]:
            yield onnx.helper.make_node("BodyInput", [outer], [inner.name])


def _inline_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError):
        return model  # the functions stay opaque, and the rest of the graph still counts
