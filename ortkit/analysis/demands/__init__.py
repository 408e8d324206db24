"""What a graph demands of its inputs, read from the nodes that use them.

This is evidence, not proof: only a run shows that a model accepts an input.
"""

from dataclasses import dataclass, field

from ortkit.analysis.demands.axes import AxisDemands, AxisUse, trace_layout
from ortkit.analysis.demands.footprint import largest_step_bytes
from ortkit.analysis.demands.lengths import find_max_length
from ortkit.analysis.demands.scopes import with_distinct_names
from ortkit.analysis.demands.values import Contents, ValueUse, trace_contents
from ortkit.analysis.demands.weights import mark_weights
from ortkit.model.graph import Graph

__all__ = [
    "AxisUse",
    "Demands",
    "ValueUse",
    "find_demands",
    "find_max_length",
    "largest_step_bytes",
]


@dataclass(frozen=True)
class Demands:
    """What is asked of one input's axes and of its values."""

    layout: AxisDemands = field(default_factory=AxisDemands)
    contents: Contents = field(default_factory=Contents)


def find_demands(graph: Graph, name: str, rank: int | None) -> Demands:
    """The demands on the input `name`. A rank of None is worked out too, where it can be."""
    graph = with_distinct_names(graph)
    layout = trace_layout(graph, name, rank)
    mark_weights(graph, name, layout)
    return Demands(layout, trace_contents(graph, name))
