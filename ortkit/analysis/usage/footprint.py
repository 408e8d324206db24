"""How much memory a run needs at the least, worked out without running."""

import math
from collections.abc import Mapping
from typing import cast

import onnx

from ortkit import ops
from ortkit.errors import OrtkitError
from ortkit.model import flow
from ortkit.model.graph import Graph, operand
from ortkit.ops import Trait
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer


def largest_step_bytes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most bytes that one node reads and writes, given the shapes of the tensor inputs.

    Weights, and values whose sizes cannot be worked out, count as nothing.
    """
    top = graph.model.graph
    tensors = {name for name, declared in graph.inputs.items() if declared.HasField("tensor_type")}
    given = {name: shape for name, shape in shapes.items() if name in tensors}
    try:
        edges = infer(graph.model, Operators(), given, strict=False, fixed_weights=True)
    except OrtkitError:
        return 0
    weights = flow.weight_names(top)
    dtypes = {name: edge.dtype for name, edge in edges.items() if name not in weights}
    counts = {
        name: math.prod(cast("tuple[int, ...]", shape))
        for name in dtypes
        if (shape := edges[name].shape) is not None and all(isinstance(d, int) for d in shape)
    }
    for node in top.node:
        if node.output and node.output[0] not in counts:
            counts[node.output[0]] = _carried_count(graph, node, counts)
    sizes = {
        n: counts.get(n, 0) * dtype.itemsize for n, dtype in dtypes.items() if dtype is not None
    }
    steps = (
        sum(sizes.get(name, 0) for name in {*node.input, *node.output})
        for node in top.node
        if not ops.has(node, Trait.RESHAPES)
    )
    return max(steps, default=0)


def _carried_count(graph: Graph, node: onnx.NodeProto, counts: Mapping[str, int]) -> int:
    """The elements in an output whose shape is unknown, from the count of its input."""
    if ops.has(node, Trait.SAME_SHAPE | Trait.PERMUTES):
        return max(counts.get(name, 0) for name in node.input)
    weights = graph.constant_shape(operand(node, 1)) or ()
    if node.op_type in ("MatMul", "MatMulInteger") and len(weights) == 2 and weights[0]:
        return counts.get(node.input[0], 0) // weights[0] * weights[1]
    return 0
