"""Proving that rows along the first axis are independent, whatever size the model gives it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ortkit.analysis.coupling.conditions import Conditions
from ortkit.lazy_model import Model
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.serving.batching.plans import find_plans
from ortkit.session.signature import Signature

_ROWS = "rows of a request"  # the name of the batch dim while the proof treats it as free


def prove_rows(
    source: ModelSource, signature: Signature, inputs: Collection[str], outputs: Sequence[str]
) -> Conditions | str:
    """What feeds must meet for the rows of `inputs` to be independent, or a clause on why not."""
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
