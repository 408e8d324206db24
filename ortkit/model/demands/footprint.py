"""How much memory a run needs at the least, worked out without running."""

import math
from collections.abc import Mapping

import onnx

from ortkit.model.graph import Graph

# To follow computed shapes, onnx spells out every vector, one message for each element.
_LONGEST_VECTOR_FOLLOWED = 100_000
_IN_PLACE = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}


def largest_step_bytes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most bytes that one node reads and writes, given the shapes of the tensor inputs.

    Weights, and values whose shapes cannot be inferred, count as nothing.
    """
    model = _with_shapes(graph.model, shapes)
    values = _infer(model, follow_values=False)
    vectors = (shape[0] for shape, _ in values.values() if len(shape) == 1)
    if max(vectors, default=0) <= _LONGEST_VECTOR_FOLLOWED:
        values |= _infer(model, follow_values=True)
    sizes = {name: math.prod(shape) * itemsize for name, (shape, itemsize) in values.items()}
    steps = (
        sum(sizes.get(name, 0) for name in {*node.input, *node.output})
        for node in model.graph.node
        if node.op_type not in _IN_PLACE
    )
    return max(steps, default=0)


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


def _infer(
    model: onnx.ModelProto, *, follow_values: bool
) -> dict[str, tuple[tuple[int, ...], int]]:
    """The shape and item size of each value for which both are known."""
    try:
        graph = onnx.shape_inference.infer_shapes(model, data_prop=follow_values).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        return {}
    known = {}
    for value in (*graph.input, *graph.value_info):
        tensor = value.type.tensor_type
        shape = tuple(dim.dim_value for dim in tensor.shape.dim)
        if tensor.elem_type and all(size > 0 for size in shape):
            itemsize = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
            known[value.name] = shape, itemsize
    return known
