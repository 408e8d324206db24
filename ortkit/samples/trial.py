"""Trying feeds on the model, unless they cannot fit in memory."""

import math
import time
from collections.abc import Mapping
from typing import Any, cast

from onnx import NodeProto

from ortkit import ops
from ortkit.errors import InputError, RunError
from ortkit.model import flow
from ortkit.model.graph import Graph, operand
from ortkit.ops import Trait
from ortkit.samples.explain import describe_shapes
from ortkit.samples.plan import Plan
from ortkit.samples.refusals import require_memory
from ortkit.session import Session
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer_if_possible

# What a trial raises when the model, or the machine, will not take the feeds.
REJECTIONS = (RunError, InputError)

_GENERATING_BYTES = 8  # for each element, while it is drawn and not yet in its own dtype
_TEXT_BYTES = 512


def checked_feeds(plan: Plan, graph: Graph | None) -> dict[str, Any]:
    """The plan's feeds. Raises TooLarge first if they, or a run on them, cannot fit."""
    what, fix = describe_shapes(plan), "Choose smaller sizes."
    require_memory(_input_bytes(plan), what, fix)
    if graph:
        require_memory(largest_step_bytes(graph, plan.shapes()), f"a run on {what}", fix)
    return plan.feeds()


def run_seconds(session: Session, feeds: dict[str, Any]) -> float:
    started = time.perf_counter()
    session.run(feeds)
    return time.perf_counter() - started


def _input_bytes(plan: Plan) -> int:
    total = largest = 0
    for each in plan.signature.inputs:
        count = math.prod(plan.shape(each))
        total += count * (_TEXT_BYTES if each.port.category == "text" else each.port.dtype.itemsize)
        largest = max(largest, count)
    return total + largest * _GENERATING_BYTES


def largest_step_bytes(graph: Graph, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most bytes that one node reads and writes, given the shapes of the tensor inputs.

    Weights, and values whose sizes cannot be worked out, count as nothing.
    """
    top = graph.model.graph
    tensors = {name for name, declared in graph.inputs.items() if declared.HasField("tensor_type")}
    given = {name: shape for name, shape in shapes.items() if name in tensors}
    edges, _ = infer_if_possible(graph.model, Operators(), given)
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


def _carried_count(graph: Graph, node: NodeProto, counts: Mapping[str, int]) -> int:
    """The elements in an output whose shape is unknown, from the count of its input."""
    if ops.has(node, Trait.SAME_SHAPE | Trait.PERMUTES):
        return max(counts.get(name, 0) for name in node.input)
    weights = graph.constant_shape(operand(node, 1)) or ()
    if node.op_type in ("MatMul", "MatMulInteger") and len(weights) == 2 and weights[0]:
        return counts.get(node.input[0], 0) // weights[0] * weights[1]
    return 0
