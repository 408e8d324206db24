"""The ways of merging that the graph is proved to allow."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.coupling import Padding, Proof, prove
from ortkit.serving.batch_key import MergePlan


@dataclass(frozen=True)
class Plans:
    allowed: Sequence[MergePlan]
    """Those that pad the most come first."""
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """The outputs that a merged run cannot give, each with why."""
    unpadded: str | None = None
    """Why some dim is not padded for an output that can be merged."""


def find_plans(
    analysis: ModelAnalysis, batch_axes: Mapping[str, int], padding: Padding, outputs: Sequence[str]
) -> Plans:
    if analysis.graph is None:
        reason = "its graph cannot be read to prove that merging is safe; verify=False skips that"
        return Plans([], dict.fromkeys(outputs, reason))
    rows = prove(analysis, batch_axes, {})
    obstacles = {name: rows.faults[name] for name in outputs if name in rows.faults}
    mergeable = [name for name in outputs if name not in obstacles]
    if not mergeable:
        return Plans([], obstacles)
    dims = list(dict.fromkeys(dim for axes in padding.values() for dim, _ in axes.values()))
    allowed, unpadded = [], None
    for chosen in [dims, *([dim] for dim in dims if len(dims) > 1)] if dims else ():
        proof = _prove_for(analysis, batch_axes, padding, chosen)
        cleared = [name for name in mergeable if name not in proof.faults]
        if cleared:
            allowed.append(MergePlan(chosen, cleared, proof.conditions, proof.axes))
        if chosen is dims and cleared == mergeable:
            break
        if cleared != mergeable:
            name = next(name for name in mergeable if name in proof.faults)
            which = f" for output {name!r}" if cleared else ""
            unpadded = (
                f"there is no padding along {' and '.join(map(repr, chosen))}{which}, so only "
                f"equal lengths merge: {proof.faults[name]}"
            )
    allowed.append(MergePlan((), mergeable, rows.conditions, rows.axes))
    return Plans(allowed, obstacles, unpadded)


def _prove_for(
    analysis: ModelAnalysis, batch_axes: Mapping[str, int], padding: Padding, dims: Collection[str]
) -> Proof:
    chosen = {
        name: {axis: each for axis, each in axes.items() if each[0] in dims}
        for name, axes in padding.items()
    }
    return prove(analysis, batch_axes, chosen)
