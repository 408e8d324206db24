"""The ways of merging that the graph is proved to allow."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ortkit.analysis import ModelAnalysis
from ortkit.analysis.coupling import Padding, prove
from ortkit.analysis.coupling.conditions import Conditions
from ortkit.lazy_model import Model
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.serving.batch_key import MergePlan
from ortkit.session import Session, model_of

_ROWS = "rows of a request"  # the name of the batch dim while the proof treats it as free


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
    # A feed with no batch dim is never padded, so neither is any dim that it has.
    held = {
        d for n, spec in analysis.specs.items() if n not in batch_axes for d in spec.shape or ()
    }
    named = (dim for axes in padding.values() for dim, _ in axes.values())
    dims = [dim for dim in dict.fromkeys(named) if dim not in held]
    allowed, unpadded = [], None
    for chosen in [dims, *([dim] for dim in dims if len(dims) > 1)] if dims else ():
        padded = {
            name: {axis: each for axis, each in axes.items() if each[0] in chosen}
            for name, axes in padding.items()
        }
        proof = prove(analysis, batch_axes, padded)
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


def prove_rows(
    session: Session, inputs: Collection[str], outputs: Sequence[str]
) -> Conditions | str:
    """What feeds must meet for the rows of `inputs` to be independent, or a clause on why not."""
    source, signature = model_of(session).original.source, model_of(session).signature
    if source.is_ort_format:
        return "the graph of an .ort file cannot be read"
    if name := next((name for name in inputs if not signature.inputs[name].shape), None):
        return f"its input {name!r} declares no axis of rows"
    specs = {
        name: replace(spec, shape=(_ROWS, *(spec.shape or ())[1:])) if name in inputs else spec
        for name, spec in signature.inputs.items()
    }
    model = read_structure(source)
    for declared in model.graph.input:
        if declared.name in inputs and (dims := declared.type.tensor_type.shape.dim):
            dims[0].dim_param = _ROWS
    model.graph.ClearField("value_info")
    for declared in model.graph.output:
        if declared.type.HasField("tensor_type"):
            declared.type.tensor_type.ClearField("shape")
    with_free_rows = ModelSource(source.label, data=model.SerializeToString())
    analysis = Model(with_free_rows).analysis(specs)
    plans = find_plans(analysis, dict.fromkeys(inputs, 0), {}, outputs)
    if reason := next(iter(plans.obstacles.values()), None):
        return reason
    (plan,) = plans.allowed
    for name in outputs:
        if plan.axes and 0 not in plan.axes[name]:
            return f"its output {name!r} does not lead with the rows"
    return plan.conditions
