"""The longest sequence that a model has positions for."""

from collections.abc import Iterator

from onnx import NodeProto

from ortkit import ops
from ortkit.analysis.usage.scopes import with_distinct_names
from ortkit.analysis.usage.values import REARRANGING, shift, table_rows
from ortkit.model.graph import Graph, operand
from ortkit.ops import Trait

_FEWEST_POSITIONS = 8  # anything shorter is a shape or a list of pads, not a table of positions


def find_max_length(graph: Graph) -> int | None:
    """The size of the smallest constant table that is cut or indexed by a run-time length."""
    return min((limit for _, limit in position_tables(with_distinct_names(graph))), default=None)


def position_tables(graph: Graph) -> Iterator[tuple[str, int]]:
    """Each value that is read from a table of positions, with the most steps that it can have."""
    for node in graph.nodes:
        limits = (limit for limit in _limits(graph, node) if limit >= _FEWEST_POSITIONS)
        yield from ((node.output[0], limit) for limit in limits)


def _limits(graph: Graph, node: NodeProto) -> Iterator[int]:
    if ops.has(node, Trait.EMBEDDING):
        yield from (graph.constant_shape(operand(node, 3)) or ())[:1]
    elif node.op_type == "Slice":
        yield from _sliced_size(graph, node)
    elif node.op_type.startswith("Gather") and (rows := table_rows(graph, node, 1)):
        first = _first_position(graph, node.input[1])
        if first is not None:
            yield rows - first


def _sliced_size(graph: Graph, node: NodeProto) -> Iterator[int]:
    shape = graph.constant_shape(node.input[0])
    ends, axes = operand(node, 2), operand(node, 3)
    if shape and ends and graph.constant(ends) is None and _holds_positions(graph, node, shape):
        for axis in (graph.integers(axes) or ()) if axes else (0,):
            if -len(shape) <= axis < len(shape):
                yield shape[axis]


def _holds_positions(graph: Graph, node: NodeProto, shape: tuple[int, ...]) -> bool:
    """A plain vector does only if it counts up. Any other is a filter or a window."""
    if len(shape) > 1:
        return True
    values = graph.integers(node.input[0])
    return values is not None and values == tuple(range(len(values)))


def _first_position(graph: Graph, value: str) -> int | None:
    """Where `value` starts counting, or None if it is not a count along a sequence."""
    first = 0
    while node := graph.producer(value):
        if node.op_type == "Range":
            return first + (graph.integers(node.input[0]) or (0,))[0]
        if node.op_type == "CumSum":  # of a mask of ones
            return first + 1
        if node.op_type in ("Add", "Sub"):
            first += shift(graph, node, 0) or 0
        elif node.op_type not in REARRANGING and node.op_type != "Mul":
            break
        value = node.input[0]
    return None
