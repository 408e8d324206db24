"""Following empty inputs to the nodes that cannot survive them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from ortkit.errors import OrtkitError
from ortkit.memory.dtypes import Array
from ortkit.model import flow
from ortkit.model.graph import Graph
from ortkit.runtime.fatal import Operands, Rule
from ortkit.shapes import Edge, Operators
from ortkit.shapes.graph import infer

FedShapes = Mapping[str, Sequence[int | str] | None]
"""By input: sizes, or names that stand for any size but 0. None is an empty one of no shape."""


class Hazard(NamedTuple):
    input: str
    node: str


def find_hazard(
    graph: Graph,
    rules: Mapping[str, Sequence[Rule]],
    operators: Operators,
    fed: FedShapes,
    flags: Mapping[str, Array],
) -> Hazard | None:
    """A node that an empty input may kill the process in. What is not known is taken as empty.

    `flags` are the values of inputs that may choose a branch.
    """
    shapes = _infer(graph, operators, fed, flags)
    empty = [name for name, shape in fed.items() if shape is None or 0 in shape]
    origins = _follow(graph, shapes, empty)
    for node in graph.nodes:
        # Inference does not enter a branch that it knows is not taken.
        if node.op_type in rules and (not shapes or any(name in shapes for name in node.output)):
            reached = [origins[name] for name in node.input if name in origins]
            if reached and any(r(_operands(node, shapes, origins)) for r in rules[node.op_type]):
                return Hazard(reached[0], flow.describe_node(node))
    return None


def _infer(
    graph: Graph,
    operators: Operators,
    fed: FedShapes,
    flags: Mapping[str, Array],
) -> Mapping[str, Edge]:
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    weights = model.graph.initializer
    for index in reversed([i for i, weight in enumerate(weights) if weight.name in fed]):
        del weights[index]
    weights.extend(onnx.numpy_helper.from_array(flag, name) for name, flag in flags.items())
    tensors = {each.name for each in model.graph.input if each.type.HasField("tensor_type")}
    inputs = {
        name: shape
        for name, shape in fed.items()
        if shape is not None and name in tensors and name not in flags
    }
    try:
        return infer(model, operators, inputs, strict=False, fixed_weights=True)
    except OrtkitError:
        return {}


def _follow(graph: Graph, shapes: Mapping[str, Edge], empty: Sequence[str]) -> dict[str, str]:
    """The values that may be empty because an input is, each with that input."""
    origins = {name: name for name in empty}
    # A size of 0 also travels as a number, from a Shape node to a Reshape or an Expand.
    for name, edge in shapes.items():
        if 0 in (edge.shape or ()) and (origin := _nearest(graph, name, origins)):
            origins[name] = origin
    pending = list(origins)
    for value in pending:
        for name in _affected(graph, value, origins):
            shape = shapes.get(name, Edge()).shape
            if name and name not in origins and (shape is None or None in shape):
                origins[name] = origins[value]
                pending.append(name)
    return origins


def _nearest(graph: Graph, value: str, origins: Mapping[str, str]) -> str | None:
    """The origin of the nearest value behind this one that has one."""
    pending, seen = [value], {value}
    for name in pending:
        if name in origins:
            return origins[name]
        if node := graph.producer(name):
            pending += [each for each in flow.reads(node) if each not in seen]
            seen.update(flow.reads(node))
    return None


def _affected(graph: Graph, value: str, empty: Collection[str]) -> Iterator[str]:
    """The outputs of the nodes that are likely to pass on the emptiness of `value`."""
    for node, slot in graph.readers(value):
        if node.op_type == "Concat":
            if all(name in empty for name in node.input):  # an empty cache is joined to new keys
                yield from node.output
        # The later inputs of a fused operator are weights, masks and caches.
        elif slot == 0 or (node.domain != "com.microsoft" and node.op_type != "Attention"):
            yield from node.output


def _operands(node: onnx.NodeProto, shapes: Mapping[str, Edge], empty: Collection[str]) -> Operands:
    def empty_axes(name: str) -> list[bool] | None:
        if name not in empty:
            return []
        shape = shapes.get(name, Edge()).shape
        return None if shape is None else [dim is None or dim == 0 for dim in shape]

    attributes = {each.name: each.i for each in node.attribute if each.type == each.INT}
    dtype = shapes.get(node.input[0], Edge()).dtype
    axes = [empty_axes(name) for name in node.input]
    return Operands(axes, attributes, "" if dtype is None else dtype.name)
