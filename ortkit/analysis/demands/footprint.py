"""How much memory a run needs at the least, worked out without running."""

import math
from collections.abc import Mapping

import onnx

from ortkit.analysis.demands.grid import ELEMENTWISE
from ortkit.model.graph import Graph, operand

# To follow computed shapes, onnx spells out every vector, one message for each element.
_LONGEST_VECTOR_FOLLOWED = 100_000
_IN_PLACE = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_SAME_COUNT = ELEMENTWISE | _IN_PLACE | {"Transpose", "Softmax"}


def largest_step_bytes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most bytes that one node reads and writes, given the shapes of the tensor inputs.

    Weights, and values whose sizes cannot be worked out, count as nothing.
    """
    model = _with_shapes(graph.model, shapes)
    values = _infer(model, follow_values=False)
    vectors = (each[0] for each in map(_shape, values) if each and len(each) == 1)
    if max(vectors, default=0) <= _LONGEST_VECTOR_FOLLOWED:
        values = _infer(model, follow_values=True) or values
    counts = {v.name: math.prod(shape) for v in values if (shape := _shape(v)) is not None}
    for node in model.graph.node:
        if node.output and node.output[0] not in counts:
            counts[node.output[0]] = _carried_count(graph, node, counts)
    sizes = {value.name: counts.get(value.name, 0) * _itemsize(value) for value in values}
    steps = (
        sum(sizes.get(name, 0) for name in {*node.input, *node.output})
        for node in model.graph.node
        if node.op_type not in _IN_PLACE
    )
    return max(steps, default=0)


def _carried_count(graph: Graph, node: onnx.NodeProto, counts: Mapping[str, int]) -> int:
    """The elements in an output whose shape was lost, as it is after most computed reshapes."""
    if node.op_type in _SAME_COUNT:
        return max(counts.get(name, 0) for name in node.input)
    weights = graph.constant_shape(operand(node, 1)) or ()
    if node.op_type in ("MatMul", "MatMulInteger") and len(weights) == 2 and weights[0]:
        return counts.get(node.input[0], 0) // weights[0] * weights[1]
    return 0


def _with_shapes(
    original: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]]
) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    # Declared shapes may hold the sizes that the model happened to be exported with.
    del model.graph.value_info[:]
    del model.graph.output[:]
    for value in model.graph.input:
        if value.name in shapes and value.type.HasField("tensor_type"):
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(element, shapes[value.name]))
    return model


def _infer(model: onnx.ModelProto, *, follow_values: bool) -> list[onnx.ValueInfoProto]:
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=follow_values).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return []
    return [*graph.input, *graph.value_info]


def _shape(value: onnx.ValueInfoProto) -> tuple[int, ...] | None:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value for dim in tensor.shape.dim)
    return shape if tensor.HasField("shape") and all(size > 0 for size in shape) else None


def _itemsize(value: onnx.ValueInfoProto) -> int:
    element = value.type.tensor_type.elem_type
    return int(onnx.helper.tensor_dtype_to_np_dtype(element).itemsize) if element else 0
