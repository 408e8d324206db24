"""How a graph uses its inputs, read from the nodes that use them.

This is evidence, not proof: only a run shows that a model accepts an input.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ortkit.analysis.usage.axes import AxisUsage, AxisUse, mark_weights, trace_layout
from ortkit.analysis.usage.values import Contents, trace_contents
from ortkit.model.graph import Graph
from ortkit.model.positions import Table, tables_of
from ortkit.ops import ValueUse

__all__ = ["AxisUse", "Usage", "ValueUse", "find_max_length", "find_usage", "position_limits"]

_FEWEST_POSITIONS = 8  # anything shorter is a shape or a list of pads, not a table of positions


@dataclass(frozen=True)
class Usage:
    """How the graph uses one input's axes and its values."""

    layout: AxisUsage = field(default_factory=AxisUsage)
    contents: Contents = field(default_factory=Contents)


def find_usage(graph: Graph, name: str, rank: int | None) -> Usage:
    """How the graph uses the input `name`. A rank of None is worked out too, where it can be."""
    layout = trace_layout(graph, name, rank)
    mark_weights(graph, name, layout)
    return Usage(layout, trace_contents(graph, name))


def find_max_length(graph: Graph) -> int | None:
    """The longest sequence that the model has positions for."""
    return min((limit for _, limit in position_limits(graph)), default=None)


def position_limits(graph: Graph) -> Iterator[tuple[str, int]]:
    """Each value that is read from a table of positions, with the most steps that it can have."""
    for table in (table for node in graph.nodes for table in tables_of(graph, node)):
        limit = table.rows - table.skipped
        if limit >= _FEWEST_POSITIONS and not (table.is_fed or _is_filter(graph, table)):
            yield table.node.output[0], limit


def _is_filter(graph: Graph, table: Table) -> bool:
    """A vector that is sliced is a filter or a window, unless it counts up from 0."""
    data = table.node.input[0]
    is_vector = table.node.op_type == "Slice" and len(graph.constant_shape(data) or ()) == 1
    return is_vector and graph.integers(data) != tuple(range(table.rows))
