"""Loading a model for capture, or without it where a replay could be wrong."""

from __future__ import annotations

from collections.abc import Callable

from ortkit import runtime
from ortkit.analysis.replay import why_needs_64_bits, why_not_replayable
from ortkit.errors import ProviderError
from ortkit.lazy_model import Model
from ortkit.model.graph import Graph, read_graph
from ortkit.plugin.records import SessionConfig
from ortkit.session.loaded import LoadedModel
from ortkit.session.loading import guarded_source
from ortkit.session.plan import LoadPlan, plan_load
from ortkit.session.signature import is_numeric_tensor


def load_capturing(plan: LoadPlan, load: Callable[[LoadPlan], LoadedModel]) -> LoadedModel:
    """A model that is not captured has `capture_graph` among its unapplied options."""
    graph = read_graph(guarded_source(plan))
    reason = (graph and why_not_replayable(graph)) or _why_cut(plan.config, graph, plan.model)
    if not reason:
        try:
            model = load(plan)
        except ProviderError as error:  # if capturing was not the cause, the next load says so
            # With no cause, it is the plugin's refusal and not the runtime's.
            if error.__cause__ is None or (plan.strict and plan.options.capture_graph != "all"):
                raise
            reason = f"the runtime cannot capture it: {runtime.explain(error.__cause__)}"
        else:
            # Some providers settle their config only once they see the model.
            reason = _why_cut(model.config, graph, plan.model) or _why_unbound(model)
            if not (reason := reason or _why_frozen(model, graph)):
                return model
            model.close()
    options = plan.options.replace(capture_graph=False)
    plain = plan_load(
        plan.model, plan.device, options, strict=plan.strict, instruments=plan.instruments
    )
    unapplied = {**plan.unapplied, **plain.unapplied, "capture_graph": reason}
    return load(plain._replace(unapplied=unapplied))


def _why_cut(config: SessionConfig, graph: Graph | None, model: Model) -> str | None:
    if not config.capture_cuts_int64:
        return None
    unread = "the graph cannot be read to rule out large ones"
    need = why_needs_64_bits(graph, model.operators()) if graph else unread
    return need and f"a capture would cut each int64 to 32 bits, and {need}"


def _why_frozen(model: LoadedModel, graph: Graph | None) -> str | None:
    """The runtime accepts a branch that is on the CPU from end to end, which no replay runs."""
    if model.device.memory_info.host_readable:
        return None
    for name in model.native.ports_on_host():
        if name in model.signature.outputs:
            return f"the CPU computes output {name!r}, and a replay would keep its first values"
        if not graph or any(n.op_type not in ("Shape", "Size") for n, _ in graph.readers(name)):
            return f"the CPU reads input {name!r}, and a replay would keep its first values"
    return None


def _why_unbound(model: LoadedModel) -> str | None:
    if not model.binds:
        return "the model runs in pieces, whose values pass through the host"
    if model.options.capture_graph != "all":
        return None
    for name, spec in (*model.signature.inputs.items(), *model.signature.outputs.items()):
        if not is_numeric_tensor(spec):
            return f"{name!r} is {spec}, which has no fixed buffer"
    return None
