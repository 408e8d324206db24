"""How a graph uses its inputs, read from the nodes that use them.

This is evidence, not proof: only a run shows that a model accepts an input.
"""

from dataclasses import dataclass, field

from ortkit.analysis.usage.axes import AxisUsage, AxisUse, mark_weights, trace_layout
from ortkit.analysis.usage.footprint import largest_step_bytes
from ortkit.analysis.usage.lengths import find_max_length
from ortkit.analysis.usage.scopes import with_distinct_names
from ortkit.analysis.usage.values import Contents, trace_contents
from ortkit.model.graph import Graph
from ortkit.ops import ValueUse

__all__ = [
    "AxisUse",
    "Usage",
    "ValueUse",
    "find_max_length",
    "find_usage",
    "largest_step_bytes",
]


@dataclass(frozen=True)
class Usage:
    """How the graph uses one input's axes and its values."""

    layout: AxisUsage = field(default_factory=AxisUsage)
    contents: Contents = field(default_factory=Contents)


def find_usage(graph: Graph, name: str, rank: int | None) -> Usage:
    """How the graph uses the input `name`. A rank of None is worked out too, where it can be."""
    graph = with_distinct_names(graph)
    layout = trace_layout(graph, name, rank)
    mark_weights(graph, name, layout)
    return Usage(layout, trace_contents(graph, name))
