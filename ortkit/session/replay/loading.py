"""Loading a model for capture, or without it where a replay could be wrong."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ortkit import runtime
from ortkit.analysis.host_reads import why_not_replayable
from ortkit.errors import ProviderError
from ortkit.model.graph import read_graph
from ortkit.session.loaded import LoadedModel
from ortkit.session.plan import LoadPlan, plan_load
from ortkit.session.signature import is_numeric_tensor


def load_capturing(plan: LoadPlan, load: Callable[[LoadPlan], LoadedModel]) -> LoadedModel:
    """A model that is not captured has `capture_graph` among its unapplied options."""
    graph = read_graph(plan.source)
    reason = why_not_replayable(graph) if graph else None
    if reason is None:
        if plan.options.capture_graph != "all":
            return load(plan)
        try:
            model = load(plan)
        except ProviderError as error:  # if capturing was not the cause, the next load says so
            if error.__cause__ is None:  # the plugin's refusal, and not the runtime's
                raise
            reason = f"the runtime cannot capture it: {runtime.explain(error.__cause__)}"
        else:
            if (reason := _why_unbound(model)) is None:
                return model
            model.close()
    options = plan.options.replace(capture_graph=False)
    plain = plan_load(
        plan.source, plan.device, options, strict=plan.strict, instruments=plan.instruments
    )
    unapplied = {**plan.unapplied, **plain.unapplied, "capture_graph": reason}
    return load(dataclasses.replace(plain, unapplied=unapplied))


def _why_unbound(model: LoadedModel) -> str | None:
    if not model.binds:
        return "Python kernels run on the host"
    for name, spec in (*model.signature.inputs.items(), *model.signature.outputs.items()):
        if not is_numeric_tensor(spec):
            return f"{name!r} is {spec}, which has no fixed buffer"
    return None
