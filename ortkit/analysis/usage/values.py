"""What an input's values are used for: indexing a table, measuring a dim, dividing, and so on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Any

from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.positions import added_constant, only_integer
from ortkit.ops import Trait, ValueUse

# Operators whose first input's values reach the output unchanged, though perhaps rearranged.
_REARRANGING = ops.names(Trait.MOVES) | {"Cast", "CastLike", "Pad", "BodyInput", "ReduceMax", "Abs"}


@dataclass
class Contents:
    """How the graph uses the values of one input."""

    uses: set[ValueUse] = field(default_factory=set)
    indices: range | None = None  # the values that fall inside every table that they index
    compared_with: list[int] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)  # the categories that an encoder knows


def trace_contents(graph: Graph, name: str) -> Contents:
    contents = Contents()
    for node, slot, offset in _readers(graph, name):
        if use := _use(graph, node, slot):
            contents.uses.add(use)
        if rows := table_rows(graph, node, slot):
            allowed = contents.indices or range(rows - offset)
            contents.indices = range(max(allowed.start, -offset), min(allowed.stop, rows - offset))
        value = only_integer(graph, node.input[1 - slot]) if node.op_type == "Equal" else None
        if value is not None:
            contents.compared_with.append(value - offset)
        contents.keys = contents.keys or _categories(node)
    return contents


def table_rows(graph: Graph, node: NodeProto, slot: int) -> int | None:
    """The size of the constant table that `node` indexes with its input at `slot`."""
    if (table := (op := ops.of(node)).tables.get(slot)) is not None:
        shape = graph.constant_shape(operand(node, table)) or ()
        axis = attribute(node, op.axis_attribute, 0)
        return shape[axis] if -len(shape) <= axis < len(shape) else None
    if node.op_type == "OneHot" and slot == 0:
        return only_integer(graph, node.input[1])
    if node.op_type == "Equal":  # comparing with 0, 1, 2, ... is a one-hot encoding
        values = graph.integers(node.input[1 - slot]) or ()
        return len(values) if len(values) > 1 and values == tuple(range(len(values))) else None
    return None


def _readers(graph: Graph, name: str) -> Iterator[tuple[NodeProto, int, int]]:
    """Each node that reads an input's items, with the slot and the constant added on the way."""
    # Of two ways to a value, the one that shifts more is for wrapping negative indices.
    pending, seen = [(0, 0, name)], {""}
    while pending:
        _, offset, value = heappop(pending)
        for node, slot in () if value in seen else graph.readers(value):
            yield node, slot, offset
            added = 0 if _keeps_values(node, slot) else added_constant(graph, node, slot)
            if added is not None:
                for output in node.output:
                    heappush(pending, (abs(offset + added), offset + added, output))
        seen.add(value)


def _keeps_values(node: NodeProto, slot: int) -> bool:
    if node.op_type == "Cast" and attribute(node, "to") == TensorProto.BOOL:
        return False
    if node.op_type == "Where":
        return slot > 0
    return node.op_type == "Concat" or (node.op_type in {*_REARRANGING, "Clip"} and slot == 0)


def _use(graph: Graph, node: NodeProto, slot: int) -> ValueUse | None:
    if node.op_type == "Sub" and slot == 1 and only_integer(graph, node.input[0]) == 1:
        return ValueUse.MASK
    if node.op_type == "Cast" and attribute(node, "to") == TensorProto.BOOL:
        return ValueUse.MASK
    if node.op_type in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        return ValueUse.LENGTH if _comes_from(graph, node.input[1 - slot], "Range") else None
    if node.op_type == "Mul" and _comes_from(graph, node.input[1 - slot], "Shape"):
        return ValueUse.FRACTION
    return ops.of(node).uses.get(slot)


def _comes_from(graph: Graph, value: str, op_type: str) -> bool:
    while (node := graph.producer(value)) and node.op_type in _REARRANGING:
        value = node.input[0]
    return node is not None and node.op_type == op_type


def _categories(node: NodeProto) -> list[Any]:
    """The keys of a label encoder, a one-hot encoder or a vectoriser."""
    for each in node.attribute:
        if each.name.startswith(("keys_", "cats_", "pool_")) or each.name.endswith("_vocabulary"):
            texts = [text.decode(errors="replace") for text in each.strings]
            return texts or [*each.ints, *each.floats]
    return []
