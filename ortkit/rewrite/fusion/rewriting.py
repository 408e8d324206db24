"""Making a fused graph. Only the optimiser's fusions that pass the audit are applied.

Everything else stays as the user's exporter wrote it: inputs, outputs, metadata, masks, functions,
bodies, and references to external weights.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx
from onnx import ModelProto

from ortkit import runtime
from ortkit.model.external import UnreachableError
from ortkit.model.source import ModelSource
from ortkit.rewrite.bodies import make_names_unique
from ortkit.rewrite.editing import rebuild
from ortkit.rewrite.fusion import audit
from ortkit.rewrite.fusion.matching import Fusion, find_fusions
from ortkit.rewrite.fusion.outcome import NotFusedError, NothingToFuseError
from ortkit.rewrite.fusion.sketch import attentions, sketch
from ortkit.rewrite.fusion.source_graph import SourceGraph
from ortkit.rewrite.target import Target
from ortkit.rewrite.working import WorkingModel
from ortkit.runtime.optimiser import OptimiserError, UnknownFormError, optimise

_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul"}
_NOTHING_FOUND = "the model has no float32 self-attention in a form that can be fused"


def fuse(model: WorkingModel, target: Target) -> WorkingModel:
    """The fused version. Raises NotFusedError."""
    fused = onnx.load_model_from_string(rewrite(model.source, target))
    return WorkingModel.adopt(fused, model.folder)


def rewrite(source: ModelSource, target: Target) -> bytes:
    """The fused model. Raises NotFusedError."""
    try:
        return _rewrite(source, target)
    except (NotFusedError, UnreachableError):
        raise
    except Exception as error:  # the graph may be unchecked so far, and malformed in any way
        raise NotFusedError(f"the graph cannot be rewritten: {runtime.explain(error)}") from error


def _rewrite(source: ModelSource, target: Target) -> bytes:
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
    # Reversed, so that the first layer's widening of a mask serves the later ones.
    nodes = [node for fusion in reversed(fusions) for node in fusion.nodes]
    make_names_unique(graph.model.graph)
    rebuild(graph.model, nodes, [weight for fusion in fusions for weight in fusion.weights])
    return graph.model
