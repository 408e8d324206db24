"""The copy of a model that passes work on: a small graph, with each weight in a file of its own.

Every version of the model shares those files, so trying one costs little memory, and a model may
be larger than the 2 GB that a protobuf message holds.
"""

from __future__ import annotations

import hashlib
import math
import os
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortkit._util.text import printable
from ortkit.analysis import ModelAnalysis
from ortkit.errors import ModelError
from ortkit.lazy_model import Model
from ortkit.model import flow
from ortkit.model.external import UnreachableError, external_weights
from ortkit.model.functions import inline
from ortkit.model.graph import Graph, attribute, make_names_unique
from ortkit.model.reading import external_tensors, read_whole, set_inline, stored_bytes
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.model.source import ModelSource
from ortkit.rewrite import bodies
from ortkit.shapes import Operators

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


class WorkingModel:
    """A version of a model. It is never changed: a pass makes another, in the same folder."""

    def __init__(self, proto: ModelProto, folder: Path, operators: Operators | None = None) -> None:
        self.proto, self.folder = proto, folder
        self.operators = operators or Operators()
        """The custom operators that it may use, whose shape functions passes need."""

    def with_proto(self, proto: ModelProto) -> WorkingModel:
        """Another version, whose external weights are in the same folder."""
        return WorkingModel(proto, self.folder, self.operators)

    def draft(self) -> ModelProto:
        """A copy of the graph to change, for `with_proto`."""
        return deepcopy(self.proto)

    @classmethod
    def copy_of(
        cls, source: ModelSource, folder: Path, operators: Operators | None = None
    ) -> WorkingModel:
        """The model with its functions inlined, and its weights copied. Raises ModelError."""
        label = printable(source.label)
        if source.is_ort_format:
            raise ModelError(f"{label} is in ORT format. Give the original .onnx file.")
        try:
            external = external_weights(source)
        except UnreachableError as error:
            raise ModelError(f"{label} cannot be rewritten: {error}.") from error
        proto = read_whole(source, external.locations)
        for tensor in external_tensors(proto):
            _place(tensor, stored_bytes(tensor, external.folder), folder)
        _lift_constants(proto)
        # Inlining copies the graph, so the weights leave it first. It may add more constants.
        flat = inline(_with_weights_in(folder, proto))
        _lift_constants(flat)
        make_names_unique(flat.graph)
        flat = _with_weights_in(folder, flat)
        _merge_equal_weights(flat.graph)
        return cls(flat, folder, operators)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.proto)

    @cached_property
    def nodes(self) -> list[NodeProto]:
        """Every node, including those in bodies, each after those that it reads from."""
        return list(bodies.running_order(self.proto.graph))

    @cached_property
    def scope_of(self) -> dict[str, bodies.Scope]:
        """For each value, the main graph or the body that defines it. No two have one name."""
        return bodies.scope_of(self.proto.graph)

    @cached_property
    def opset(self) -> int:
        return flow.opset_versions(self.proto).get("", 0)

    @cached_property
    def source(self) -> ModelSource:
        """This version as a file that sessions can load."""
        path = self.folder / f"{os.urandom(8).hex()}.onnx"
        path.write_bytes(self.proto.SerializeToString())
        return ModelSource("the rewritten model", path, is_temporary=True)

    @cached_property
    def analysis(self) -> ModelAnalysis:
        return Model(self.source, lambda: self.operators).analysis()

    @cached_property
    def _weights(self) -> dict[str, TensorProto]:
        top = self.proto.graph
        fed = {value.name for scope in bodies.scopes(top) for value in scope.graph.input}
        return {each.name: each for each in _initializers(top) if each.name not in fed}

    def weight_shape(self, value: str) -> tuple[int, ...] | None:
        """The shape of a float32 constant that no feed can replace, or None for any other value."""
        if node := self.graph.producer(value, "Identity", "Transpose"):
            is_weight = self.weight_shape(node.input[0]) is not None
            return self.graph.constant_shape(value) if is_weight else None
        tensor = self._weights.get(value)
        return tuple(tensor.dims) if tensor and tensor.data_type == TensorProto.FLOAT else None

    def weight(self, value: str) -> NDArray[np.float32]:
        """The contents of a value that has a `weight_shape`."""
        if node := self.graph.producer(value, "Identity", "Transpose"):
            array = self.weight(node.input[0])
            return array if node.op_type == "Identity" else array.transpose(attribute(node, "perm"))
        return self.contents(self._weights[value])

    def contents(self, tensor: TensorProto) -> NDArray[Any]:
        """Those of one of this version's tensors."""
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return np.frombuffer(stored_bytes(tensor, self.folder), dtype).reshape(tensor.dims)

    def store(self, name: str, array: NDArray[Any] | np.generic) -> TensorProto:
        """A new weight, which any later version may use."""
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape)
        _place(tensor, array.tobytes(), self.folder)
        return tensor


def set_external(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    for field in (*_DATA_FIELDS, "external_data"):
        tensor.ClearField(field)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _with_weights_in(folder: Path, proto: ModelProto) -> ModelProto:
    """Moves the large initializers that are not in files yet."""
    for tensor in _initializers(proto.graph):
        if tensor.data_location != TensorProto.EXTERNAL and _is_large(tensor):
            if tensor.HasField("raw_data"):
                _place(tensor, tensor.raw_data, folder)
            elif tensor.data_type in _FLOATS:
                _place(tensor, numpy_helper.to_array(tensor).tobytes(), folder)
    # A message keeps the memory of its cleared fields, and a copy does not.
    return onnx.load_model_from_string(proto.SerializeToString())


def _place(tensor: TensorProto, data: bytes, folder: Path) -> None:
    """Equal weights share a file. Small ones stay in the graph, for shape inference."""
    if _is_large(tensor):
        path = folder / f"{hashlib.sha256(data).hexdigest()[:32]}.bin"
        if not path.exists():
            path.write_bytes(data)
        set_external(tensor, path.name, 0, len(data))
    else:
        set_inline(tensor, data)


def _is_large(tensor: TensorProto) -> bool:
    return math.prod(tensor.dims) > MOST_VALUES_KEPT


def _initializers(top: GraphProto) -> list[TensorProto]:
    return [tensor for scope in bodies.scopes(top) for tensor in scope.graph.initializer]


def _lift_constants(proto: ModelProto) -> None:
    """Make every float constant an initializer, however it was exported."""
    top = proto.graph
    if proto.ir_version < _FIRST_IR_WITH_PLAIN_WEIGHTS:  # which listed each weight as an input
        proto.ir_version, weights = _FIRST_IR_WITH_PLAIN_WEIGHTS, flow.weight_names(top)
        for index in reversed(range(len(top.input))):
            if top.input[index].name in weights:
                del top.input[index]
    for graph in (scope.graph for scope in bodies.scopes(top)):
        outputs = {value.name for value in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            value = attribute(node, "value") if flow.operator_name(node) == "Constant" else None
            if value and value.data_type in _FLOATS and node.output[0] not in outputs:
                value.name = node.output[0]
                graph.initializer.add().CopyFrom(value)
                del graph.node[index]


def _merge_equal_weights(top: GraphProto) -> None:
    """Make one weight of those that are large and equal, as in the branches of an If."""
    graphs = [scope.graph for scope in bodies.scopes(top)]
    at_edges = {value.name for graph in graphs for value in (*graph.input, *graph.output)}
    first: dict[object, str] = {}
    names: dict[str, str] = {}
    for tensor in _initializers(top):
        if tensor.external_data and tensor.name not in at_edges:
            contents = tensor.external_data[0].value, tensor.data_type, tuple(tensor.dims)
            names[tensor.name] = first.setdefault(contents, tensor.name)
    for node in flow.all_nodes(top.node):
        node.input[:] = [names.get(name, name) for name in node.input]
    bodies.place_weights(top)
