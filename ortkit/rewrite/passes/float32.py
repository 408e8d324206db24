"""The float32 pass, which widens a float16 model. Its inputs and outputs keep their dtypes.

Fusion and int8 read only float32, so this is what lets them start.
"""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite import bodies
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.passes import InapplicableError, Job, Pass, Whole
from ortkit.rewrite.working import WorkingModel
from ortkit.shapes.protos import tensor_types

_HALF, _SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def _prepare(job: Job) -> Whole:
    model = job.model
    top = model.proto.graph
    weights = [each for scope in bodies.scopes(top) for each in scope.graph.initializer]
    if not (halves := {each.name for each in weights if each.data_type == _HALF}):
        raise InapplicableError
    edges = [value for value in (*top.input, *top.output) if not value.type.HasField("tensor_type")]
    if any(each.elem_type == _HALF for value in edges for each in tensor_types(value.type)):
        raise InapplicableError("It takes or gives float16 in a sequence or an optional.")
    if any(value.name in halves for value in top.input):  # a Cast of one crashes older runtimes
        raise InapplicableError("A float16 weight is also an input, so a feed may replace it.")
    proto = model.draft()
    for scope in bodies.scopes(proto.graph):
        graph = scope.graph
        declared = [*graph.value_info, *((*graph.input, *graph.output) if scope.outer else ())]
        for each in (each for value in declared for each in tensor_types(value.type)):
            each.elem_type = _SINGLE if each.elem_type == _HALF else each.elem_type
        for tensor in graph.initializer:
            _widen_tensor(model, tensor)
        for node in graph.node:
            _widen_node(model, node, halves)
    _cast_at_edges(proto.graph, Editor(model, "float32"))
    return Whole(model.with_proto(proto))


def _widen_tensor(model: WorkingModel, tensor: TensorProto) -> None:
    if tensor.data_type == _HALF:
        tensor.CopyFrom(model.store(tensor.name, model.contents(tensor).astype(np.float32)))


def _widen_node(model: WorkingModel, node: NodeProto, weights: set[str]) -> None:
    for each in node.attribute:
        if each.name in _DTYPE_ATTRIBUTES and each.i == _HALF:
            each.i = _SINGLE
        elif each.HasField("t"):
            _widen_tensor(model, each.t)
    is_cast = flow.operator_name(node) == "Cast" and attribute(node, "to") == _SINGLE
    if is_cast and node.input[0] in weights:  # so that later passes see a weight
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))


def _cast_at_edges(top: GraphProto, editor: Editor) -> None:
    inputs, outputs = (
        {e.name: editor.name(e.name, "wide") for e in side if e.type.tensor_type.elem_type == _HALF}
        for side in (top.input, top.output)
    )
    edges = [(value, value.name) for value in (*top.input, *top.output)]
    bodies.rename(top, inputs | outputs)
    for value, name in edges:
        value.name = name
    first = [helper.make_node("Cast", [a], [b], b, to=_SINGLE) for a, b in inputs.items()]
    last = [
        helper.make_node("Cast", [wide], [name], editor.name(name, "Cast"), to=_HALF)
        for name, wide in outputs.items()
        if name not in inputs
    ]
    flow.replace_nodes(top, [*first, *top.node, *last])


PASS = Pass("float32", 32, _prepare)
