"""Asking onnx about one node at a time.

onnx knows the types and shapes of every standard operator, and passes named dims through. Asked
node by node, it sees only what has been proved, and none of the shapes that a model declares.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

import onnx

from ortkit.shapes.formula import Dim, RejectedError, UndecidedError
from ortkit.shapes.protos import fixed_size
from ortkit.shapes.value import Value, tensor

_REFUSALS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    IndexError,
    RuntimeError,
)


@functools.lru_cache(maxsize=1024)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


class OnnxInference:
    """Translates values to onnx's types and back. Each formula travels as a dim name."""

    def __init__(self) -> None:
        self._names: dict[Dim, str] = {}
        self._dims: dict[str, Dim] = {}

    def outputs(
        self,
        schema: onnx.defs.OpSchema,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        opsets: Mapping[str, int],
    ) -> list[Value]:
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value}
        if not all(value.is_typed for value in given.values()):
            raise UndecidedError("the type of an input is not known")
        types = {name: self.type_of(value) for name, value in given.items()}
        data = {
            name: onnx.numpy_helper.from_array(value.constant)
            for name, value in given.items()
            if value.constant is not None
        }
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, {}, imports)
        except _REFUSALS as error:
            raise RejectedError(f"onnx rejects it: {' '.join(str(error).split())}") from None
        outputs = [self.value_of(found[name]) if name in found else Value() for name in node.output]
        return [_without_false_zeros(output, given.values()) for output in outputs]

    def type_of(self, value: Value) -> onnx.TypeProto:
        if value.container is not None:
            return value.container
        shape = None if value.shape is None else [self._name(dim) for dim in value.shape]
        return onnx.helper.make_tensor_type_proto(value.element, shape)

    def value_of(self, found: onnx.TypeProto) -> Value:
        if found.WhichOneof("value") not in (None, "tensor_type"):
            return Value(container=found)
        described = found.tensor_type
        dims = (self._dims.get(dim.dim_param, fixed_size(dim)) for dim in described.shape.dim)
        return tensor(described.elem_type, dims if described.HasField("shape") else None)

    def _name(self, dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        name = self._names.setdefault(dim, f"d{len(self._names)}")
        self._dims[name] = dim
        return name


def _without_false_zeros(output: Value, inputs: Iterable[Value]) -> Value:
    """A rule in onnx that forgets to check for a symbolic dim reads it as 0."""
    if output.shape is None or 0 not in output.shape:
        return output
    dims = [dim for value in inputs for dim in value.shape or ()]
    if 0 in dims or all(isinstance(dim, int) for dim in dims):
        return output
    return tensor(output.element, (None if dim == 0 else dim for dim in output.shape))
