"""Resizing a grid of position embeddings by two matrix products.

Vision transformers fit that grid to each image with a cubic Resize, which on the CPU can take as
long as two of their layers. It is linear, and acts on each axis by itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.fusion.layouts import Layouts, are_equal

_SIZES, _HEIGHT, _WIDTH = 3, 2, 3


def resizes_as_products(layouts: Layouts) -> Iterator[NodeProto]:
    graph = layouts.graph
    resizes = list(filter(_is_plain_cubic, graph.nodes))
    # A product would spread a NaN or an infinity in a feed over the whole map.
    fed = graph.downstream(graph.feedable) if resizes else ()
    for node in resizes:
        if (grid := node.input[0]) not in fed and _keeps_its_channels(layouts, node):
            down, across = _matrix(node, _HEIGHT), _matrix(node, _WIDTH)
            half = f"{node.output[0]}/fused/half"
            yield from (*down, *across)
            yield helper.make_node("MatMul", [down[-1].output[0], grid], [half], half)
            yield helper.make_node("MatMul", [half, across[-1].output[0]], node.output, node.name)


def _keeps_its_channels(layouts: Layouts, node: NodeProto) -> bool:
    """Whether only the last two axes change. The runtime also resizes maps with channels last."""
    old, new = layouts.shape(node.input[0]), layouts.shape(node.output[0])
    return len(old) == len(new) == 4 and all(map(are_equal, old[:_HEIGHT], new[:_HEIGHT]))


def _is_plain_cubic(node: NodeProto) -> bool:
    """With scales in place of sizes, an axis may move although its size stays the same."""
    if flow.operator_name(node) != "Resize" or not operand(node, _SIZES):
        return False
    return (
        attribute(node, "mode") == b"cubic"
        and attribute(node, "keep_aspect_ratio_policy", b"stretch") == b"stretch"
        and not attribute(node, "coordinate_transformation_mode", b"").startswith(b"tf_")
        and not attribute(node, "axes")
        and not attribute(node, "antialias")
    )


def _matrix(resize: NodeProto, axis: int) -> list[NodeProto]:
    """Nodes that resize an identity matrix, so that the runtime itself gives the coefficients."""
    nodes: list[NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{resize.output[0]}/fused/{axis}/{op_type} {len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    index = add("Constant", value=numpy_helper.from_array(np.array([axis], np.int64)))
    old = add("Gather", add("Shape", resize.input[0]), index)
    new = add("Gather", resize.input[_SIZES], index)
    identity = add("EyeLike", add("ConstantOfShape", add("Concat", old, old, axis=0)))
    sizes = add("Concat", *((new, old) if axis == _HEIGHT else (old, new)), axis=0)
    add("Resize", identity, *resize.input[1:_SIZES], sizes)
    nodes[-1].attribute.extend(resize.attribute)
    return nodes
