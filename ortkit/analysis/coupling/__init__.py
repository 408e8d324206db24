"""Proving from a graph that merging and padding leave a request's answer as it is.

The batch dim and each padded dim are followed from the inputs, node by node, with the values that
the padding holds. A node may work along a padded axis only where those values cannot count: zeros
in a sum, or scores far below the rest in a softmax or a maximum. It may never work along the rows,
or compute with a size that merging changes. A node with no rule proves nothing.

Computed values are taken not to overflow, so no score outweighs a mask near float32's lowest value.
For any weaker mask, the scores must be bounded from the weights and the request's own values.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ortkit.analysis.coupling.conditions import Conditions
from ortkit.analysis.coupling.facts import (
    MOST_PADDED_AXES,
    Fact,
    Part,
    Region,
    WeakMaskError,
    regions,
)
from ortkit.analysis.coupling.intervals import COMPUTED, Interval, Measurement, either, interval_of
from ortkit.analysis.coupling.magnitudes import Magnitudes
from ortkit.analysis.coupling.sizes import Sizes
from ortkit.analysis.coupling.walk import Coupling, Findings, Walk
from ortkit.analysis.model import ModelAnalysis
from ortkit.analysis.ports import Port
from ortkit.model import flow
from ortkit.model.weights import StoredWeights
from ortkit.shapes.formula import as_atom, symbol

__all__ = ["Coupling", "OutputAxes", "Padding", "Proof", "prove"]

Padding = Mapping[str, Mapping[int, tuple[str, Any]]]
"""For each input, its padded axes, each with the name of its dim and the value that fills it."""

OutputAxes = Mapping[int, str | None]
"""The axes of an output that merging lengthens, each with its padded dim, or None for the rows."""


@dataclass(frozen=True)
class Proof:
    faults: Mapping[str, str] = field(default_factory=dict)
    """The outputs that merging may change, each with why."""
    conditions: Conditions = field(default_factory=Conditions)
    """The others are unchanged for the requests that meet these."""
    axes: Mapping[str, OutputAxes] = field(default_factory=dict)
    """Where those other outputs hold each request's answer."""


def prove(
    analysis: ModelAnalysis,
    batch_axes: Mapping[str, int],
    padding: Padding,
    magnitudes: Magnitudes | None = None,
) -> Proof:
    """Judge stacking requests along `batch_axes`, and padding them. `analysis` needs a graph.

    If a mask turns out to be weak, the proof starts again with `magnitudes` from the weights.
    """
    graph = analysis.graph
    assert graph is not None
    rows: dict[str, None] = {}
    padded: dict[str, str] = {}
    sources = {}
    always_fed = {n for n, s in analysis.specs.items() if s.kind == "tensor" and not s.optional}
    for port in analysis.ports:
        if port.name in batch_axes:
            rows[port.dim_name(batch_axes[port.name])] = None
        padded |= {port.dim_name(i): dim for i, (dim, _) in padding.get(port.name, {}).items()}
        for axis in range(port.rank if port.name in always_fed else 0):
            sources[port.dim_name(axis)] = Measurement(port.name, "size", axis)
    sources |= {dim: sources[name] for name, dim in padded.items() if name in sources}
    dims = Sizes(rows, padded, sources)
    found: Findings = {name: Fact() for name in graph.inputs}
    for port in analysis.ports:
        fills = {axis: fill for axis, (_, fill) in padding.get(port.name, {}).items()}
        batch_axis = batch_axes.get(port.name)
        found[port.name] = _of_input(port, batch_axis, fills, port.name in always_fed, dims)
    walk = Walk(analysis.values, flow.opset_versions(graph.model).get("", 1), dims, magnitudes)
    try:
        findings = zip(graph.outputs, walk.run(graph.model.graph, found), strict=True)
    except WeakMaskError:
        magnitudes = Magnitudes(graph, analysis.values, StoredWeights(analysis.model.source))
        return prove(analysis, batch_axes, padding, magnitudes)
    results = {name: _output_axes(name, finding, dims) for name, finding in findings}
    faults = {name: each for name, each in results.items() if isinstance(each, str)}
    axes = {name: each for name, each in results.items() if not isinstance(each, str)}
    return Proof(faults, dims.conditions, axes)


def _of_input(
    port: Port, batch_axis: int | None, fills: Mapping[int, Any], is_always_fed: bool, dims: Sizes
) -> Fact | str:
    free = [axis for axis, dim in enumerate(port.shape or ()) if not isinstance(dim, int)]
    shape = {axis: dims.simplified(symbol(port.dim_name(axis))) for axis in free}
    axes = {axis: dims.axis(dim) for axis, dim in shape.items() if dims.changes(dim)}
    if axes.keys() != {*fills, batch_axis} - {None}:
        return f"its input {port.name!r} has a merged dim on an axis that is not merged"
    if len(fills) > MOST_PADDED_AXES:
        return f"its input {port.name!r} has more than {MOST_PADDED_AXES} padded axes"
    is_readable = port.dtype.kind in "biuf" and is_always_fed
    low, high = (0, 1) if port.dtype.kind == "b" else (-np.inf, np.inf)

    def interval_at(where: Region) -> Interval:
        axes_in = {part: [axis for axis, each in where if each is part] for part in Part}
        if padded := axes_in[Part.PADDING]:
            return either(*(interval_of(np.asarray(fills[axis])) for axis in padded))
        first = axes_in[Part.FIRST]
        reading = (
            Measurement(port.name, "first", first[0]) if first else Measurement(port.name, "values")
        )
        return Interval(low, high, recipe=reading) if is_readable else COMPUTED

    return Fact(axes, {where: interval_at(where) for where in regions(axes)})


def _output_axes(name: str, finding: Fact | str, dims: Sizes) -> OutputAxes | str:
    """Where to cut an output into the answers of solo runs, or why that cannot be done."""
    if isinstance(finding, str):
        return finding
    if not any(axis.rows for axis in finding.axes.values()):
        return f"its output {name!r} has no batch dim"
    axes = {}
    for index, axis in finding.axes.items():
        if (atom := as_atom(axis.size)) is None or atom.text not in dims.merged:
            return f"its output {name!r} has an axis of size {axis.size}, which cannot be split"
        axes[index] = None if axis.rows else atom.text
    return axes
