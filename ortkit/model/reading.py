"""Parsing a model, with or without its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import ModelProto, NodeProto, SparseTensorProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, set_external_data

from ortkit._util.text import printable
from ortkit.errors import ModelError
from ortkit.memory.dtypes import BY_CODE, STRING
from ortkit.model import flow
from ortkit.model.functions import inline
from ortkit.model.names import name_is_not_text
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError

LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the fields around the weights
_CONSTANT_DTYPES = {"int": np.int64, "float": np.float32, "string": object}


class NameEncodingError(ModelError):
    """A model is whole, but has a name that is not text."""


def skim_model(source: ModelSource) -> ModelProto:
    """The model without its large tensors' values. Raises MalformedError or DecodeError."""
    return onnx.load_model_from_string(source.skimmed())


def read_structure(source: ModelSource) -> ModelProto:
    """The model with the values of its small tensors only. Raises ModelError."""
    label = printable(source.label)
    if source.is_ort_format:
        raise ModelError(f"{label} is in ORT format. Infer shapes from the original .onnx file.")
    try:
        model = skim_model(source)
    except (DecodeError, MalformedError) as error:
        raise ModelError(
            f"{label} cannot be read: it is damaged, is not an ONNX model, or nests its bodies "
            "deeper than protobuf allows, which is about 30 levels."
        ) from error
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph, so it is not an ONNX model.")
    _check_names(model, label)
    folder = source.path.parent if source.path else source.folder
    for tensor in external_tensors(model):  # some exporters store even axes and shapes externally
        # Without a length, onnx would read to the end of the file.
        length = next((each.value for each in tensor.external_data if each.key == "length"), "")
        count = max(math.prod(tensor.dims), int(length) / 8) if length.isdecimal() else math.inf
        if folder and count <= MOST_VALUES_KEPT:
            # The TypeError is onnx's, for a folder whose name is not UTF-8.
            with suppress(OSError, TypeError, ValueError, onnx.checker.ValidationError):
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                tensor.data_location = TensorProto.DEFAULT
    return model


def read_whole(source: ModelSource, locations: Mapping[str, str]) -> ModelProto:
    """The whole model. External weights stay in their files, which `locations` renames."""
    data = source.path.read_bytes() if source.path else source.data or b""
    model = onnx.load_model_from_string(data)
    _check_names(model, printable(source.label))
    for entry in (entry for tensor in external_tensors(model) for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = locations.get(entry.value, entry.value)
    return model


def with_own_weights(
    source: ModelSource, folder: Path, scratch: Callable[[], Path]
) -> bytes | Path:
    """The model with its external weights, which lie in `folder`. Raises ModelError.

    If they do not fit in one message, it is a file with a copy of them in the folder `scratch()`.
    """
    model = read_whole(source, {})
    tensors = external_tensors(model)
    try:
        for tensor in tensors:
            file = folder / ExternalDataInfo(tensor).location
            if not file.resolve().is_relative_to(folder.resolve()):
                raise ValueError(f"{printable(str(file))} is outside the model's folder")
        if model.ByteSize() + sum(map(_stored_size, tensors)) <= LARGEST_FILE:
            for tensor in tensors:
                set_inline(tensor, stored_bytes(tensor, folder))
            return bytes(model.SerializeToString())
        path = scratch() / "model.onnx"
        with path.with_suffix(".data").open("wb") as weights:
            for tensor in tensors:
                data = stored_bytes(tensor, folder)
                is_small = math.prod(tensor.dims) <= MOST_VALUES_KEPT  # as a Reshape's target is
                set_inline(tensor, data if is_small else b"")
                if not is_small:
                    set_external_data(tensor, "model.data", weights.tell(), len(data))
                    tensor.ClearField("raw_data")
                    weights.write(data)
        path.write_bytes(model.SerializeToString())
    except (OSError, ValueError) as error:
        label = printable(source.label)
        raise ModelError(f"Cannot read the weights of {label}: {error}.") from error
    return path


def external_tensors(model: ModelProto) -> list[TensorProto]:
    """Every tensor whose values are in another file, in bodies and functions too."""
    return [tensor for tensor in _tensors(model) if tensor.data_location == tensor.EXTERNAL]


def stored_bytes(tensor: TensorProto, folder: Path) -> bytes:
    """An external tensor's data. onnx's reader is not used, as it refuses hard-linked files."""
    place = ExternalDataInfo(tensor)
    with (folder / place.location).open("rb") as file:
        file.seek(place.offset or 0)
        return file.read(_stored_size(tensor))


def _stored_size(tensor: TensorProto) -> int:
    item_bytes = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(ExternalDataInfo(tensor).length or math.prod(tensor.dims) * item_bytes)


def set_inline(tensor: TensorProto, data: bytes) -> None:
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")
    tensor.raw_data = data


def constant_tensor(node: NodeProto) -> TensorProto | SparseTensorProto:
    """The value of a Constant node. Raises ValueError or KeyError if the node is malformed."""
    (attribute,) = node.attribute
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | SparseTensorProto):
        return value
    dtype = _CONSTANT_DTYPES[attribute.name.removeprefix("value_").removesuffix("s")]
    return onnx.numpy_helper.from_array(np.array(value, dtype))


def operand_dtypes(source: ModelSource, op_type: str, node_name: str) -> list[str]:
    """The dtypes that the nodes of this type and name read, as far as onnx can infer them."""
    try:
        model = onnx.shape_inference.infer_shapes(inline(read_structure(source)))
    except (ModelError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []
    codes: dict[str, int] = {}
    for graph in _graphs(model):
        values = (*graph.input, *graph.value_info, *graph.output)
        codes |= {value.name: value.type.tensor_type.elem_type for value in values}
        codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = [
        n for n in flow.model_nodes(model) if n.op_type == op_type and n.name.endswith(node_name)
    ]
    found = dict.fromkeys(codes.get(name, 0) for node in nodes for name in node.input)
    elements = [BY_CODE[code] for code in found if code in BY_CODE]
    return ["string" if element is STRING else element.numpy_name for element in elements]


def _check_names(model: ModelProto, label: str) -> None:
    """Protobuf gives bytes in place of a string that is not UTF-8."""
    names: list[str | bytes] = []
    for graph in _graphs(model):
        for value in (*graph.input, *graph.output):
            names += [value.name, *(dim.dim_param for dim in value.type.tensor_type.shape.dim)]
        names += [tensor.name for tensor in graph.initializer]
    for node in flow.model_nodes(model):
        names += node.output
        if isinstance(own := node.name, bytes):  # nothing refers to it, so it can be mended
            node.name = own.decode(errors="backslashreplace")
    for name in names:
        if isinstance(name, bytes):
            raise NameEncodingError(f"{label} {name_is_not_text(name)}")


def _graphs(model: ModelProto) -> list[onnx.GraphProto]:
    return [model.graph, *(body for node in flow.model_nodes(model) for body in flow.bodies(node))]


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    for graph in _graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    for each in (each for node in flow.model_nodes(model) for each in node.attribute):
        yield from (each.t, *each.tensors, each.sparse_tensor.values, each.sparse_tensor.indices)
