"""Inputs that are an operator's weights, and not its data."""

from collections.abc import Iterator

from onnx import NodeProto

from ortkit import ops
from ortkit.analysis.usage.axes import FILTERS, AxisUsage, AxisUse
from ortkit.model.graph import Graph, attribute
from ortkit.ops import Trait

_PREPARING = ops.names(Trait.CONVERTS) | {"Transpose"}


def mark_weights(graph: Graph, name: str, layout: AxisUsage) -> None:
    """Note in `layout` if every node that uses the input takes it as weights."""
    uses, rank = list(_uses(graph, name)), layout.rank or 0
    layout.is_weights = bool(uses) and all(_takes_weights(graph, *use, rank) for use in uses)
    for node, slot in graph.readers(name) if layout.is_weights else ():
        if ops.has(node, FILTERS) and slot == ops.of(node).weight:
            layout.uses |= dict.fromkeys(range(2, rank), AxisUse.KERNEL)
            if (groups := attribute(node, "group", 1)) > 1:
                layout.sizes |= {0: (groups,), 1: (1,)}


def _uses(graph: Graph, name: str) -> Iterator[tuple[NodeProto, int]]:
    pending, seen = [name], {name}
    while pending:
        for node, slot in graph.readers(pending.pop()):
            if node.op_type not in _PREPARING or slot:
                yield from [(node, slot)] if node.op_type != "Shape" else []
            elif node.output[0] not in seen:
                seen.add(node.output[0])
                pending.append(node.output[0])


def _takes_weights(graph: Graph, node: NodeProto, slot: int, rank: int) -> bool:
    op = node.op_type
    if op == "Gather":
        is_lookup = slot == 0 and rank == 2 and not attribute(node, "axis")
        return is_lookup and graph.constant_shape(node.input[1]) is None
    if ops.has(node, Trait.PRODUCT):
        return slot > 0 and rank <= 2 and graph.constant_shape(node.input[0]) is None
    if ops.has(node, Trait.RECURRENT):
        return slot in (1, 2, 3, 7)
    if ops.has(node, Trait.LAYER_NORM):
        return slot in (ops.of(node).weight, ops.of(node).bias)
    return slot > 0 and (ops.has(node, FILTERS | Trait.CHANNEL_NORM) or op == "PRelu")
