"""What a request carries for batching: its size, and which others it can be merged with."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from ortkit.analysis.coupling import OutputAxes
from ortkit.analysis.coupling.conditions import Conditions


@dataclass(frozen=True, eq=False)
class MergePlan:
    """Requests for only these outputs, which meet the conditions, may be padded along `dims`."""

    dims: Collection[str]
    outputs: Sequence[str]
    conditions: Conditions = field(default_factory=Conditions)
    axes: Mapping[str, OutputAxes] | None = None
    """Those of each output. None if the proof was skipped."""


@dataclass(frozen=True, slots=True)
class BatchKey:
    group: Hashable
    """Equal for requests that can be merged. None for one that cannot."""
    outputs: Sequence[str]
    rows: int = 1
    sizes: tuple[int, ...] = ()
    """The size of each dim that may be padded."""
    width: int = 1
    """The cells in one row: the product of `sizes`."""
    shared: tuple[str, ...] = ()
    """The feeds that have no batch dim."""
    plan: MergePlan | None = None
    items: int = 1
    """The values that its other feeds hold for each cell."""
    bucketed: tuple[int, ...] = ()
    """`sizes`, rounded up to their buckets where the plan allows."""
