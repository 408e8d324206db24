"""Reading onnx's types, tensors and attributes into plain Python."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import onnx

from ortkit.memory.dtypes import BY_CODE, Array, DType, element_of
from ortkit.shapes.formula import UndecidedError
from ortkit.shapes.results import Edge


class Attributes(Mapping[str, Any]):
    """A node's attributes over some defaults, each decoded when first asked for."""

    def __init__(self, node: onnx.NodeProto, defaults: Mapping[str, Any] | None = None) -> None:
        self._values = {**(defaults or {}), **{each.name: each for each in node.attribute}}

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if isinstance(value, onnx.AttributeProto):
            value = self._values[name] = _decode(onnx.helper.get_attribute_value(value))
        return list(value) if isinstance(value, list) else value  # a copy, for callers to change

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def dtype_of(code: int) -> DType | None:
    if code in BY_CODE:
        return BY_CODE[code].dtype
    is_defined = code in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(code) if is_defined else None


def declared_edge(declared: onnx.TypeProto) -> Edge:
    """The kind, the dtype and the fixed dims of a type."""
    match declared.WhichOneof("value"):
        case "tensor_type":
            tensor = declared.tensor_type
            shape = tuple(map(fixed_size, tensor.shape.dim)) if tensor.HasField("shape") else None
            return Edge(shape, dtype_of(tensor.elem_type))
        case "optional_type":
            inner = declared_edge(declared.optional_type.elem_type)
            return Edge(None, inner.dtype, kind="optional", key_dtype=inner.key_dtype, inner=inner)
        case "sequence_type":
            item = declared_edge(declared.sequence_type.elem_type)
            return Edge(None, item.dtype, kind="sequence", key_dtype=item.key_dtype)
        case "map_type":
            item = declared_edge(declared.map_type.value_type)
            key_dtype = dtype_of(declared.map_type.key_type)
            return Edge(None, item.dtype, kind="map", key_dtype=key_dtype)
    return Edge(kind=None)


def declaration(name: str, edge: Edge) -> onnx.ValueInfoProto:
    """A value as a graph declares it. A map, or a value whose dtype is unknown, gets no type.

    Free dims get no names: the runtime would trust those, and exporters give one to unrelated dims.
    """
    if edge.dtype is None or edge.key_dtype is not None or edge.kind is None:
        return onnx.ValueInfoProto(name=name)
    code = element_of(edge.dtype).code
    if edge.kind == "optional":
        inner = declaration(name, edge.inner or Edge(None, edge.dtype)).type
        return onnx.helper.make_value_info(name, onnx.helper.make_optional_type_proto(inner))
    if edge.kind == "sequence":
        return onnx.helper.make_tensor_sequence_value_info(name, code, None)
    sizes = [dim if isinstance(dim, int) else None for dim in edge.shape or ()]
    return onnx.helper.make_tensor_value_info(name, code, None if edge.shape is None else sizes)


def tensor_types(outer: onnx.TypeProto) -> Iterator[onnx.TypeProto.Tensor]:
    """The tensor type inside a type, if there is one."""
    match outer.WhichOneof("value"):
        case "tensor_type":
            yield outer.tensor_type
        case "sequence_type" | "optional_type" as kind:
            yield from tensor_types(getattr(outer, kind).elem_type)
        case "map_type":
            yield from tensor_types(outer.map_type.value_type)


def declared_dims(tensor: onnx.TypeProto.Tensor) -> tuple[int | str | None, ...] | None:
    """A tensor type's sizes and dim names, or None if it declares no rank."""
    dims = tuple(dim.dim_param or fixed_size(dim) for dim in tensor.shape.dim)
    return dims if tensor.HasField("shape") else None


def fixed_size(dim: onnx.TensorShapeProto.Dimension) -> int | None:
    """Some exporters write -1 for a free dim."""
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def read_tensor(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise UndecidedError("a tensor is needed that is too large to be read for inference")
    array = onnx.numpy_helper.to_array(tensor)
    array.flags.writeable = False
    return array


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return read_tensor(value) if isinstance(value, onnx.TensorProto) else value
