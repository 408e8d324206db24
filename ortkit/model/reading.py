"""Parsing a model, with or without its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto

from ortkit._util.text import printable
from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.skim import MOST_VALUES_KEPT, skim_model
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError

_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": object}


def read_structure(source: ModelSource) -> ModelProto:
    """The model with the values of its small tensors only. Raises ModelError."""
    label = printable(source.label)
    if source.is_ort_format:
        raise ModelError(f"{label} is in ORT format. Infer shapes from the original .onnx file.")
    try:
        model = skim_model(source)
    except (DecodeError, MalformedError, RecursionError) as error:
        raise ModelError(
            f"{label} cannot be read: it is damaged, is not an ONNX model, or nests its bodies "
            "deeper than protobuf allows, which is about 30 levels."
        ) from error
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph, so it is not an ONNX model.")
    for tensor in external_tensors(model):  # some exporters store even axes and shapes externally
        # Without a length, onnx would read to the end of the file.
        length = next((each.value for each in tensor.external_data if each.key == "length"), "")
        count = max(math.prod(tensor.dims), int(length) / 8) if length.isdecimal() else math.inf
        if source.path and count <= MOST_VALUES_KEPT:
            with suppress(OSError, ValueError, onnx.checker.ValidationError):
                folder = str(source.path.parent)
                onnx.external_data_helper.load_external_data_for_tensor(tensor, folder)
                tensor.data_location = TensorProto.DEFAULT
    return model


def read_whole(source: ModelSource, locations: Mapping[str, str]) -> ModelProto:
    """The whole model. External weights stay in their files, which `locations` renames."""
    data = source.path.read_bytes() if source.path else source.data or b""
    model = onnx.load_model_from_string(data)
    for entry in (entry for tensor in external_tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = locations.get(entry.value, entry.value)
    return model


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """Every tensor whose values are in another file, in bodies and functions too."""
    return [tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL]


def constant_tensor(node: NodeProto) -> TensorProto | SparseTensorProto:
    """The value of a Constant node. Raises ValueError or KeyError if the node is malformed."""
    (attribute,) = node.attribute
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return value
    dtype = _CONSTANT_DTYPES[attribute.name.removeprefix("value_").removesuffix("s")]
    return onnx.numpy_helper.from_array(np.array(value, dtype))


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = list(flow.model_nodes(model))
    for graph in (model.graph, *(body for node in nodes for body in flow.bodies(node))):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for each in (each for node in nodes for each in node.attribute):
        yield from (each.t, *each.tensors, each.sparse_tensor.values, each.sparse_tensor.indices)
