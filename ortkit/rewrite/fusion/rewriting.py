"""Making a fused graph. Only the optimiser's fusions that pass the audit are applied.

Everything else stays as the user's exporter wrote it: inputs, outputs, metadata, masks, functions,
bodies, and references to external weights.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import ModelProto

from ortkit.model import flow
from ortkit.model.source import ModelSource
from ortkit.rewrite.fusion import audit
from ortkit.rewrite.fusion.matching import Fusion, find_fusions
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.rewrite.fusion.sketch import attentions, sketch
from ortkit.rewrite.fusion.source_graph import SourceGraph, import_fused_operators
from ortkit.rewrite.target import Target
from ortkit.runtime.optimiser import OptimiserError, UnknownFormError, optimise

_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_NOTHING_FOUND = "the model has no float32 self-attention in a form that can be fused"


def rewrite(source: ModelSource, target: Target) -> bytes:
    """The fused model. Raises NotFusedError, and may raise anything for a malformed graph."""
    graph = SourceGraph(source)
    if not attentions(graph):
        raise NothingToFuseError(_NOTHING_FOUND)
    if any(node.op_type in _QUANTISING for node in graph.nodes):
        raise NothingToFuseError(
            "the model quantises its activations, which would magnify fusion's rounding"
        )
    found = list(find_fusions(graph, _proposal(graph)))
    if not found:
        raise NothingToFuseError(_NOTHING_FOUND)
    faithful = [each for each in found if audit.is_faithful(graph, each)]
    if not faithful:
        raise NothingToFuseError("each fusion that was found would change the model's results")
    supported = [each for each in faithful if audit.runs_on(target, graph, each)]
    if not supported:
        raise NothingToFuseError("the provider has no working kernel for fused attention")
    return bytes(_apply(graph, supported).SerializeToString())


def _proposal(graph: SourceGraph) -> ModelProto:
    try:
        return onnx.load_model_from_string(optimise(sketch(graph).SerializeToString()))
    except UnknownFormError as error:
        raise NothingToFuseError(str(error)) from error
    except OptimiserError as error:
        raise NotFusedError(f"the runtime's transformer optimiser failed: {error}") from error


def _apply(graph: SourceGraph, fusions: Sequence[Fusion]) -> ModelProto:
    """Put the fusions into the model, in place, since a copy would double the memory."""
    made_by = dict(graph.made_by)
    for fusion in reversed(fusions):  # the first layer's widening can serve the later ones
        made_by.update(flow.producers(fusion.nodes))
    nodes = flow.nodes_behind(graph.outputs, made_by)
    top = graph.model.graph
    used = {name for node in nodes for name in (*flow.reads(node), *node.output)}
    used.update(graph.outputs, (value.name for value in top.input))
    flow.replace_nodes(top, nodes)
    top.initializer.extend(weight for fusion in fusions for weight in fusion.weights)
    for named in (top.initializer, top.value_info):
        for index in reversed(range(len(named))):
            if named[index].name not in used:
                del named[index]
    import_fused_operators(graph.model)
    return graph.model
