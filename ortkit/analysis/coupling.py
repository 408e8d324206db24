"""The operators through which a request's answer would depend on what it is merged with.

A finding is a reason not to merge. The lack of one proves nothing: only runs can show that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from onnx import NodeProto

from ortkit._util.text import printable
from ortkit.analysis.demands.axes import RECURRENT, time_axis
from ortkit.analysis.model import ModelAnalysis
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute, operand

_QUANTISERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
_PADS_TO_LONGEST = frozenset({"StringSplit", "Tokenizer"})
_SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "Hardmax"})
_NORMS_FROM_AN_AXIS = frozenset({"LayerNormalization", "RMSNormalization"})
# Operator -> the default of its `axis`.
_ALONG_ONE_AXIS = {"ArgMax": 0, "ArgMin": 0, "TopK": -1, "LpNormalization": -1}
_PICKS_EXTREMES = frozenset({"ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "GlobalMaxPool"})
_COMPARES = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})


def find_coupling(
    analysis: ModelAnalysis, batch_axes: Mapping[str, int], padded_dims: Collection[str]
) -> dict[str, str]:
    """The outputs that merging along `batch_axes`, or padding, could change, each with why."""
    if (graph := analysis.graph) is None:
        return {}
    reasons: dict[str, str] = {}
    settled: set[str] = set()
    for node, fault in _faults(analysis, graph, batch_axes, padded_dims):
        reached = graph.downstream(node.output, skip=settled)
        settled |= reached
        label = f"{node.op_type} node {printable(node.name)!r}" if node.name else node.op_type
        reasons.update({name: f"its {label} {fault}" for name in graph.outputs if name in reached})
    return reasons


def _faults(
    analysis: ModelAnalysis, graph: Graph, batch_axes: Mapping[str, int], padded: Collection[str]
) -> Iterator[tuple[NodeProto, str]]:
    rows = {
        port.dim_name(batch_axes[port.name]) for port in analysis.ports if port.name in batch_axes
    }
    from_each = [graph.downstream([name]) for name in batch_axes]
    from_rows = set().union(*from_each)
    # A mask comes from a second input, or from comparing the data with something.
    from_each.append(graph.downstream(n.output[0] for n in graph.nodes if n.op_type in _COMPARES))
    of_padding = []  # these come last, since their advice holds only if nothing else is wrong
    for node in graph.nodes:
        data = operand(node, 0)
        if node.op_type in flow.RANDOM_OPERATORS:
            yield node, "draws random numbers, so merged results cannot be checked"
        elif data not in from_rows:
            continue
        elif node.op_type in _QUANTISERS:
            yield node, "takes one scale from all the rows of a batch"
        elif node.op_type in _PADS_TO_LONGEST:
            yield node, "pads every row to the longest of a batch"
        elif _mixes(analysis, graph, node, rows):
            yield node, "mixes the rows of a batch"
        elif node.op_type in _PICKS_EXTREMES and sum(data in each for each in from_each) < 2:
            # Padding is picked only now and then, which a sample of runs would miss.
            of_padding += [(node, dim) for dim in padded if _mixes(analysis, graph, node, [dim])]
    for node, dim in of_padding:
        advice = f"leaving {dim!r} out of pad would still merge equal lengths"
        yield node, f"looks along {dim!r} with no mask, and could pick the padding; {advice}"


def _mixes(analysis: ModelAnalysis, graph: Graph, node: NodeProto, dims: Collection[str]) -> bool:
    """Whether a node combines its first input's values along the input dims `dims`."""
    rank = analysis.rank(node.input[0])
    mixed = _mixed_axes(graph, node, rank)
    return mixed is None or any(
        (axis + rank if axis < 0 else axis) in analysis.axes_along(node.input[0], dims)
        for axis in mixed
    )


def _mixed_axes(graph: Graph, node: NodeProto, rank: int) -> Iterable[int] | None:
    """The axes along which a node combines its first input's values. None stands for all."""
    op = node.op_type
    if op.startswith("Reduce") or op == "CumSum":
        if operand(node, 1) and graph.constant_shape(node.input[1]) != (0,):
            return graph.integers(node.input[1]) or ()
        listed: list[int] | None = attribute(node, "axes")
        return listed or (() if attribute(node, "noop_with_empty_axes") else None)
    is_old_softmax = op in _SOFTMAXES and flow.opset_versions(graph.model).get("", 0) < 13
    if op in _NORMS_FROM_AN_AXIS or is_old_softmax:
        return range(rank)[attribute(node, "axis", 1 if is_old_softmax else -1) :]
    if op in _ALONG_ONE_AXIS or op in _SOFTMAXES:
        return (attribute(node, "axis", _ALONG_ONE_AXIS.get(op, -1)),)
    if op in ("MatMul", "Gemm"):
        return (0 if attribute(node, "transA") else -1,)
    if op in RECURRENT:
        return (time_axis(node),)
    fixed: dict[str, Iterable[int] | None] = {
        "MeanVarianceNormalization": attribute(node, "axes", (0, 2, 3)),
        "BatchNormalization": (0,) if attribute(node, "training_mode") else (),
        "GlobalMaxPool": range(2, rank),
        "Unique": None,
    }
    return fixed.get(op, ())
