"""How a graph uses its inputs, read from the nodes that use them.

This is evidence, not proof: only a run shows that a model accepts an input.
"""

from dataclasses import dataclass, field

from ortkit.analysis.usage.axes import AxisUsage, AxisUse
from ortkit.analysis.usage.values import Contents
from ortkit.ops import ValueUse

__all__ = ["AxisUse", "Usage", "ValueUse"]


@dataclass(frozen=True)
class Usage:
    """How the graph uses one input's axes and its values."""

    layout: AxisUsage = field(default_factory=AxisUsage)
    contents: Contents = field(default_factory=Contents)
