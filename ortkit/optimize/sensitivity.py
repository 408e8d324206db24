"""How much an error in each layer matters to the outputs, measured with one loaded model.

That model can add noise to any one layer's input. A small error in a wide residual stream then
counts for little, and one that a later layer magnifies counts for much, whatever the operators.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median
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
_NOISE = 0.02  # of a value's root mean square: about what 8 bits add
_MOST_REQUESTS = 8


def with_noise(model: WorkingModel, layers: Sequence[str]) -> WorkingModel:
    """The model with one more input, which says which of these layers gets noise."""
    proto, numbers = ModelProto(), {name: number for number, name in enumerate(layers)}
    proto.CopyFrom(model.proto)
    proto.graph.input.append(helper.make_tensor_value_info(_SWITCH, TensorProto.INT32, []))

    def insert(graph: GraphProto) -> None:
        nodes = []
        for node in graph.node:
            for body in flow.bodies(node):
                insert(body)
            number = numbers.get(layer_name(node))
            other = f"{_SWITCH}/{number}"
            if number is None:
                nodes.append(node)
            elif model.weight_shape(node.input[0]):  # a lookup in a table
                nodes += node, *_switched_noise(other, node.output[0], number)
                node.output[0] = other
            else:
                nodes += *_switched_noise(node.input[0], other, number), node
                node.input[0] = other
        flow.replace_nodes(graph, nodes)

    insert(proto.graph)
    return model.with_proto(proto)


def _switched_noise(value: str, output: str, number: int) -> list[NodeProto]:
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
    noise = node("RandomNormalLike", value, scale=_NOISE, seed=float(number))
    node("Add", value, node("Mul", noise, size))
    branches = {"else_branch": branch(nodes[2:3]), "then_branch": branch(nodes[3:])}
    return [*nodes[:2], helper.make_node("If", [is_on], [output], **branches)]


def measure(
    session: Session,
    layers: Sequence[str],
    requests: Sequence[Mapping[str, Any]],
    outputs: Collection[str],
    until: float,
) -> dict[str, float]:
    """For each layer, the squared error that its noise causes, over the outputs' mean square.

    `session` runs `with_noise`. It takes a run for each layer and request, so after the first
    request it goes on only while another would end before `until`.
    """

    def run(feeds: Mapping[str, Any], number: int) -> dict[str, Any]:
        results = session.run({**feeds, _SWITCH: np.array(number, np.int32)})
        arrays = {name: as_array(results[name]) for name in outputs}
        return {n: np.float64(a) for n, a in arrays.items() if a is not None and _is_numbers(a)}

    errors = defaultdict[str, Any](lambda: np.zeros(len(layers)))
    sizes = defaultdict[str, float](float)
    for feeds in requests[:_MOST_REQUESTS]:
        started, clean = monotonic(), run(feeds, -1)
        for name, array in clean.items():
            sizes[name] += _square(array)
        for number in range(len(layers)):
            for name, array in run(feeds, number).items():
                if name in clean and array.shape == clean[name].shape:
                    with np.errstate(invalid="ignore"):
                        errors[name][number] += _square(array - clean[name])
        if 2 * monotonic() - started > until:
            break
    found = sum((errors[n] / size for n, size in sizes.items() if size), np.zeros(len(layers)))
    # These requests may not reach a layer, and noise seldom changes a label.
    usual = median(found[found > 0]) if found.any() else 1
    return {name: float(each or usual) for name, each in zip(layers, found, strict=True)}


def _is_numbers(array: Any) -> bool:
    return bool(array.size and array.dtype.kind in "fiub")


def _square(array: Any) -> float:
    """The sum of squares, about each row's mean, since logits may move together at no cost."""
    array = np.where(np.isfinite(array), array, 0)
    if array.ndim and array.shape[-1] > 1:
        array = array - array.mean(-1, keepdims=True)
    return float(np.square(array).sum())
