"""Which nodes OpenVINO computes as the runtime would. The rest run on the CPU provider."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ortkit_openvino import sdk
from ortkit_openvino.faults import is_mishandled

if TYPE_CHECKING:
    from ortkit.shapes import Shapes

# It has no others, or it computes float64 as float32.
_DTYPES = {
    "float32",
    "float16",
    "bool",
    *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)),
}
# On integers, these overflow at 32 bits, saturate, divide by zero, or round as float32 does.
# They are right for the sizes of tensors, and are kept from values that come from the feeds.
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Neg", "Abs", "Sum", "CumSum", "BitShift"}
_ARITHMETIC |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min", "Clip"}
_ARITHMETIC |= {"MatMul", "Gemm", "Einsum", "ArgMax", "ArgMin", "TopK", "Unique", "Range"}
_OPSET, _IR_VERSION, _MOST_INPUTS = 23, 9, 16


def supports(node: NodeProto, shapes: Shapes) -> bool:
    if is_mishandled(node, shapes) or not _has_operator(node.domain, node.op_type):
        return False
    edges = [shapes[name] for name in (*node.input, *node.output) if name in shapes]
    if any(edge.kind not in ("tensor", None) for edge in edges):
        return False
    if any(edge.dtype is not None and edge.dtype.name not in _DTYPES for edge in edges):
        return False
    return shapes.fed.isdisjoint(node.input) or not _may_spoil_integers(node, shapes)


def _may_spoil_integers(node: NodeProto, shapes: Shapes) -> bool:
    given, made = (
        np.dtype(shapes[name].dtype if name in shapes else None)
        for name in (node.input[0], node.output[0])
    )
    if node.op_type in ("Cast", "CastLike"):
        return given.kind == "f" and made.kind in "iu"
    return given.kind in "iu" and (node.op_type in _ARITHMETIC or node.op_type.startswith("Reduce"))


@cache
def _has_operator(domain: str, op_type: str) -> bool:
    """OpenVINO does not list its operators, but it says when it has no rule for one."""
    *inputs, output = (
        helper.make_tensor_value_info(str(number), TensorProto.FLOAT, None)
        for number in range(_MOST_INPUTS + 1)
    )
    node = helper.make_node(op_type, [each.name for each in inputs], [output.name], domain=domain)
    opset = helper.make_opsetid(domain, _OPSET if domain in ("", "ai.onnx") else 1)
    graph = helper.make_graph([node], "trial", inputs, [output])
    model = helper.make_model(graph, opset_imports=[opset], ir_version=_IR_VERSION)
    try:
        sdk.core().read_model(model.SerializeToString())
    except Exception as error:  # any other complaint is about the made-up inputs
        return "No conversion rule" not in str(error)
    return True
