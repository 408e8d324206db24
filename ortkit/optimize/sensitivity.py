"""How much an error in each layer matters to the outputs, measured with one loaded model.

That model can add noise to any one layer's input. A small error in a wide residual stream then
counts for little, and one that a later layer magnifies counts for much, whatever the operators.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import geometric_mean, median
from time import monotonic
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortkit.measure.classes import as_array
from ortkit.model import flow
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel
from ortkit.session import Session

_SWITCH = "ortkit/noisy layer"
# Of a value's root mean square. Less is lost in float32's rounding, and more saturates.
_LEAST_NOISE, _MOST_NOISE = 1e-3, 3e-2
_MOST_REQUESTS = 8


def with_noise(model: WorkingModel, layers: Mapping[str, float]) -> WorkingModel:
    """The model with one more input, which says which of these layers gets its `Form.noise`."""
    proto, numbers = ModelProto(), {name: number for number, name in enumerate(layers)}
    proto.CopyFrom(model.proto)
    proto.graph.input.append(helper.make_tensor_value_info(_SWITCH, TensorProto.INT32, []))

    def insert(graph: GraphProto) -> None:
        nodes = []
        for node in graph.node:
            for body in flow.bodies(node):
                insert(body)
            number = numbers.get(name := layer_name(node))
            other = f"{_SWITCH}/{number}"
            if number is None:
                nodes.append(node)
            elif model.weight_shape(node.input[0]):  # a lookup in a table
                nodes += node, *_switched_noise(other, node.output[0], number, layers[name])
                node.output[0] = other
            else:
                nodes += *_switched_noise(node.input[0], other, number, layers[name]), node
                node.input[0] = other
        flow.replace_nodes(graph, nodes)

    insert(proto.graph)
    return model.with_proto(proto)


def _switched_noise(value: str, output: str, number: int, variance: float) -> list[NodeProto]:
    def node(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{_SWITCH}/{number}/{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def branch(some: list[NodeProto]) -> GraphProto:
        result = helper.make_tensor_value_info(some[-1].output[0], TensorProto.FLOAT, None)
        return helper.make_graph(some, result.name, [], [result])

    nodes: list[NodeProto] = []
    is_on = node(
        "Equal",
        _SWITCH,
        node("Constant", value=numpy_helper.from_array(np.array(number, np.int32))),
    )
    node("Identity", value)
    size = node("Sqrt", node("ReduceMean", node("Mul", value, value), keepdims=0))
    noise = node("RandomNormalLike", value, scale=_deviation(variance), seed=float(number))
    node("Add", value, node("Mul", noise, size))
    branches = {"else_branch": branch(nodes[2:3]), "then_branch": branch(nodes[3:])}
    return [*nodes[:2], helper.make_node("If", [is_on], [output], **branches)]


def _deviation(variance: float) -> float:
    return min(max(math.sqrt(variance), _LEAST_NOISE), _MOST_NOISE)


def measure(
    session: Session,
    layers: Mapping[str, float],
    requests: Sequence[Mapping[str, Any]],
    outputs: Collection[str],
    until: float,
) -> dict[str, float]:
    """For each layer, the outputs' relative squared error, for each unit of noise on its input.

    `session` runs `with_noise`. It takes a run for each layer and request, so after the first
    request it goes on only while another would end before `until`.
    """

    def run(feeds: Mapping[str, Any], number: int) -> dict[str, Any]:
        results = session.run({**feeds, _SWITCH: np.array(number, np.int32)})
        arrays = {name: as_array(results[name]) for name in outputs}
        return {
            n: a.astype(np.float64) for n, a in arrays.items() if a is not None and _is_numbers(a)
        }

    def error(clean: Mapping[str, Any], noisy: Mapping[str, Any]) -> float:
        alike = (n for n in clean if n in noisy and noisy[n].shape == clean[n].shape)
        with np.errstate(invalid="ignore"):
            return sum(_square(noisy[n] - clean[n]) / (_square(clean[n]) or 1) for n in alike)

    errors: dict[str, list[float]] = {name: [] for name in layers}
    for feeds in requests[:_MOST_REQUESTS]:
        started, clean = monotonic(), run(feeds, -1)
        for number, (name, variance) in enumerate(layers.items()):
            errors[name].append(error(clean, run(feeds, number)) / _deviation(variance) ** 2)
        if 2 * monotonic() - started > until:
            break
    # A geometric mean, since one request on the edge of a decision would outweigh all the others.
    found = {n: geometric_mean(filter(None, some)) for n, some in errors.items() if any(some)}
    # These requests may not reach a layer, and noise seldom changes a label.
    return dict.fromkeys(layers, median(found.values()) if found else 1) | found


def _is_numbers(array: Any) -> bool:
    return bool(array.size and array.dtype.kind in "fiub")


def _square(array: Any) -> float:
    """The sum of squares, about each row's mean, since logits may move together at no cost."""
    array = np.where(np.isfinite(array), array, 0)
    if array.ndim and array.shape[-1] > 1:
        array = array - array.mean(-1, keepdims=True)
    return float(np.square(array).sum())
