"""The operators through which a request's answer would depend on what it is merged with.

A finding is a reason not to merge. The lack of one proves nothing: only runs can show that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import onnx
from onnx import NodeProto

from ortkit._util.text import printable
from ortkit.model.graph import Graph, attribute, graphs_within, operand, read_graph
from ortkit.model.source import ModelSource

_ROWS = "ortkit rows"

_RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)
_QUANTISERS = frozenset({"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"})
_PADS_TO_LONGEST = frozenset({"StringSplit", "Tokenizer"})
_SOFTMAXES = frozenset({"Softmax", "LogSoftmax", "Hardmax"})
_NORMS_FROM_AN_AXIS = frozenset({"LayerNormalization", "RMSNormalization"})
# Operator -> the default of its `axis`.
_ALONG_ONE_AXIS = {"ArgMax": 0, "ArgMin": 0, "TopK": -1, "LpNormalization": -1}
_PICKS_EXTREMES = frozenset({"ReduceMax", "ReduceMin", "ArgMax", "ArgMin", "TopK", "GlobalMaxPool"})
_COMPARES = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
_READS_NO_VALUES = frozenset({"Shape", "Size"})


def find_coupling(
    source: ModelSource, batch_axes: Mapping[str, int], padded_dims: Collection[str]
) -> dict[str, str]:
    """The outputs that merging along `batch_axes`, or padding, could change, each with why."""
    graph = read_graph(source)
    if graph is None:
        return {}
    flow = _Flow(graph, _infer_dims(graph.model, batch_axes))
    outputs = [output.name for output in graph.model.graph.output]
    reasons: dict[str, str] = {}
    settled: set[str] = set()
    for node, fault in _faults(flow, batch_axes, padded_dims):
        reached = flow.downstream(node.output, settled)
        settled |= reached
        label = f"{node.op_type} node {printable(node.name)!r}" if node.name else node.op_type
        reasons.update({name: f"its {label} {fault}" for name in outputs if name in reached})
    return reasons


class _Flow:
    """A graph, with the names of its values' dims and the paths that data takes."""

    def __init__(self, graph: Graph, dims: Mapping[str, Sequence[str]]) -> None:
        self.graph = graph
        self._dims = dims
        versions = (o.version for o in graph.model.opset_import if o.domain in ("", "ai.onnx"))
        self._opset = max(versions, default=0)
        self._leaves_body: defaultdict[str, list[str]] = defaultdict(list)
        for node in graph.nodes:
            for body in (each.g for each in node.attribute if each.HasField("g")):
                for result in body.output:
                    self._leaves_body[result.name] += node.output

    def downstream(self, values: Iterable[str], known: Collection[str] = ()) -> set[str]:
        """`values` and all that is computed from their contents, short of the `known` ones."""
        reached: set[str] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value and value not in reached and value not in known:
                reached.add(value)
                pending += self._leaves_body.get(value, ())
                for node, _ in self.graph.readers(value):
                    pending += () if node.op_type in _READS_NO_VALUES else node.output
        return reached

    def mixes(self, node: NodeProto, dim: str) -> bool:
        """Whether a node combines its first input's values along the dim of that name."""
        dims = self._dims.get(operand(node, 0), ())
        axes = self._mixed_axes(node, len(dims))
        if axes is None:  # all of them; rows are there even where their name was lost
            return dim == _ROWS or dim in dims
        return any(dims[axis] == dim for axis in axes if -len(dims) <= axis < len(dims))

    def _mixed_axes(self, node: NodeProto, rank: int) -> Iterable[int] | None:
        op = node.op_type
        if op.startswith("Reduce") or op == "CumSum":
            if operand(node, 1) and self.graph.constant_shape(node.input[1]) != (0,):
                return self.graph.integers(node.input[1]) or ()
            listed: list[int] | None = attribute(node, "axes")
            return listed or (() if attribute(node, "noop_with_empty_axes") else None)
        if op in _NORMS_FROM_AN_AXIS or (op in _SOFTMAXES and self._opset < 13):
            return range(rank)[attribute(node, "axis", 1 if op in _SOFTMAXES else -1) :]
        if op in _ALONG_ONE_AXIS or op in _SOFTMAXES:
            return (attribute(node, "axis", _ALONG_ONE_AXIS.get(op, -1)),)
        if op in ("MatMul", "Gemm"):
            return (0 if attribute(node, "transA") else -1,)
        fixed: dict[str, Iterable[int] | None] = {
            "MeanVarianceNormalization": attribute(node, "axes", (0, 2, 3)),
            "BatchNormalization": (0,) if attribute(node, "training_mode") else (),
            "GlobalMaxPool": range(2, rank),
            "Unique": None,
        }
        return fixed.get(op, ())


def _faults(
    flow: _Flow, batch_axes: Mapping[str, int], padded_dims: Collection[str]
) -> Iterator[tuple[NodeProto, str]]:
    nodes = flow.graph.nodes
    from_rows = flow.downstream(batch_axes)
    # A mask comes from a second input, or from comparing the data with something.
    from_each = [flow.downstream([name]) for name in batch_axes]
    from_each.append(flow.downstream(n.output[0] for n in nodes if n.op_type in _COMPARES))
    of_padding = []  # these come last, since their advice holds only if nothing else is wrong
    for node in nodes:
        data = operand(node, 0)
        if node.op_type in _RANDOM:
            yield node, "draws random numbers, so merged results cannot be checked"
        elif data not in from_rows:
            continue
        elif node.op_type in _QUANTISERS:
            yield node, "takes one scale from all the rows of a batch"
        elif node.op_type in _PADS_TO_LONGEST:
            yield node, "pads every row to the longest of a batch"
        elif flow.mixes(node, _ROWS):
            yield node, "mixes the rows of a batch"
        elif node.op_type in _PICKS_EXTREMES and sum(data in each for each in from_each) < 2:
            # Padding wins only now and then, which a sample of runs would miss.
            of_padding += [(node, dim) for dim in padded_dims if flow.mixes(node, dim)]
    for node, dim in of_padding:
        advice = f"leaving {dim!r} out of pad would still merge equal lengths"
        yield node, f"looks along {dim!r} with no mask, and could pick the padding; {advice}"


def _infer_dims(model: onnx.ModelProto, batch_axes: Mapping[str, int]) -> dict[str, list[str]]:
    """The names of each value's dims, where known, with the batch dim called `_ROWS`."""
    marked = onnx.ModelProto()
    marked.CopyFrom(model)
    for graph in graphs_within(marked.graph):  # declared names would win over the traced one
        del graph.value_info[:]
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    for value in marked.graph.input:
        dims = value.type.tensor_type.shape.dim
        if batch_axes.get(value.name, len(dims)) < len(dims):
            dims[batch_axes[value.name]].dim_param = _ROWS
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError):
        marked = onnx.shape_inference.infer_shapes(marked, data_prop=True)
    return {
        value.name: [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for graph in graphs_within(marked.graph)
        for value in (*graph.output, *graph.input, *graph.value_info)
    }
