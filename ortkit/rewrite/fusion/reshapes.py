"""Giving Reshapes constant targets, because computing targets slows each step of decoding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.fusion.layouts import Layouts, are_equal

_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}


def simpler_reshapes(layouts: Layouts) -> Iterator[NodeProto]:
    """Nodes to take the place of Reshapes whose targets are computed in each run."""
    graph = layouts.graph
    values = {*graph.inputs, *graph.made_by}
    followers = [graph.downstream([name], resized=values) for name in graph.inputs]
    for node in graph.nodes:
        if flow.operator_name(node) != "Reshape" or graph.constant(operand(node, 1)) is not None:
            continue
        # Unrelated inputs may be fed different sizes, even for dims that share a name.
        if all(node.input[0] in each for each in followers if operand(node, 1) in each):
            yield from _unflattened(layouts, node) or _with_constant_target(layouts, node)


def _with_constant_target(layouts: Layouts, node: NodeProto) -> list[NodeProto]:
    before, after = layouts.shape(node.input[0]), layouts.shape(node.output[0])
    target = []
    for axis, dim in enumerate(after):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        elif axis < len(before) and are_equal(dim, before[axis]):
            target.append(0)  # which copies the input's dim
    if not after or len(target) != len(after):
        return []
    name, array = f"{node.output[0]}/fused/target", np.array(target, np.int64)
    return [
        helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(array)),
        helper.make_node("Reshape", [node.input[0], name], node.output, node.name),
    ]


def _unflattened(layouts: Layouts, node: NodeProto) -> list[NodeProto]:
    """A MatMul, if `node` only undoes the flattening of the rows that went into a Gemm."""
    graph = layouts.graph
    gemm = graph.producer(node.input[0], "Gemm")
    flattening = gemm and graph.producer(gemm.input[0], "Reshape")
    if not (gemm and flattening):
        return []
    if len(graph.readers(gemm.output[0])) > 1 or gemm.output[0] in graph.outputs:
        return []
    rows, (_, matrix, *bias) = flattening.input[0], filter(None, gemm.input)
    before, after, sizes = map(layouts.shape, (rows, node.output[0], matrix))
    if not (
        len(before) == len(after) > 0
        and sizes == (before[-1], after[-1])
        and all(map(are_equal, before[:-1], after[:-1]))
        and all(len(layouts.shape(each)) == 1 for each in bias)
        and all(attribute(gemm, name, usual) == usual for name, usual in _PLAIN_GEMM.items())
    ):
        return []
    product = f"{gemm.output[0]}/fused"
    return [
        helper.make_node("MatMul", [rows, matrix], [product], gemm.name),
        helper.make_node("Add" if bias else "Identity", [product, *bias], node.output, node.name),
    ]
