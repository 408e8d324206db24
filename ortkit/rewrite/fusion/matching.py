"""The optimiser's Attention nodes, each matched to the nodes that it would replace.

A fusion must accept every shape that those nodes do. The audit then checks its values.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortkit.model import flow
from ortkit.model.graph import operand
from ortkit.model.names import plain_domain
from ortkit.rewrite.editing import CONTRIB_DOMAIN
from ortkit.rewrite.fusion.sketch import constant, read_scores
from ortkit.rewrite.fusion.source_graph import KnownDims, SourceGraph

_MASK_SLOT = 5  # attention_bias, which is added to the scores just as the model's masks are
_FROM_OUTPUT_TO_SCORES = ("Reshape", "Transpose", "MatMul", "Softmax")


@dataclass(frozen=True)
class Fusion:
    node: NodeProto
    """The Attention node."""
    weights: list[TensorProto]
    """The three projections packed side by side, and then their biases."""
    shape: KnownDims
    """The shape of its input and output: batch, tokens and width."""
    masks: tuple[str, ...]
    replaced: list[NodeProto]

    @property
    def input(self) -> str:
        return str(self.node.input[0])

    @property
    def output(self) -> str:
        return str(self.node.output[0])

    @property
    def widened_mask(self) -> str:
        return operand(self.node, _MASK_SLOT)

    @property
    def nodes(self) -> list[NodeProto]:
        """The nodes to add to the graph."""
        return [*self._widening(), self.node] if self.masks else [self.node]

    def _widening(self) -> list[NodeProto]:
        """The sum of the masks, with a row for each token: Attention does not broadcast those."""
        wide = self.widened_mask
        ones, shape, square, target, total = (
            f"{wide}/{part}" for part in ("ones", "shape", "square", "target", "total")
        )
        return [
            constant(ones, np.ones(2, np.int64)),
            _node("Shape", [self.input], shape),
            _node("Gather", [shape, ones], square),
            _node("Concat", [ones, square], target, axis=0),
            _node("Add" if len(self.masks) > 1 else "Identity", self.masks, total),
            _node("Expand", [total, target], wide),
        ]


def find_fusions(graph: SourceGraph, proposal: ModelProto) -> Iterator[Fusion]:
    packed = {tensor.name: tensor for tensor in proposal.graph.initializer}
    for node in proposal.graph.node:
        if flow.operator_name(node) == f"{CONTRIB_DOMAIN}.Attention":
            weights = [packed[name] for name in node.input[1:3] if name in packed]
            if found := _match(graph, node, weights):
                yield found


def _match(graph: SourceGraph, proposed: NodeProto, weights: list[TensorProto]) -> Fusion | None:
    hidden, output = proposed.input[0], proposed.output[0]
    shape, masks = graph.float_shape(hidden), _masks_behind(graph, output)
    if masks is None or shape is None or len(shape) != 3 or graph.float_shape(output) != shape:
        return None
    replaced = graph.between([hidden, *masks], output)
    if not replaced or any(plain_domain(node.domain) for node in replaced):
        return None
    if _is_read_elsewhere(graph, replaced, output):
        return None
    # These names extend an existing value's name, to avoid clashes.
    for index, weight in enumerate(weights):
        weight.name = f"{output}/fused/{index}"
    inputs = [hidden, *(weight.name for weight in weights)]
    if masks:  # layers with the same masks share one widening
        inputs += [""] * (_MASK_SLOT - len(inputs)) + [f"{'+'.join(masks)}/fused/{shape[1]}"]
    node = helper.make_node("Attention", inputs, [output], f"{output}/fused", domain=CONTRIB_DOMAIN)
    node.attribute.extend(proposed.attribute)
    return Fusion(node, weights, shape, masks, replaced)


def _masks_behind(graph: SourceGraph, value: str) -> tuple[str, ...] | None:
    """The masks of the attention whose output is `value`, or None if there is no such one."""
    for op_type in _FROM_OUTPUT_TO_SCORES:
        node = graph.producer(value, op_type)
        if node is None:
            return None
        value = node.input[0]
    scores = read_scores(graph, value)
    return scores.masks if scores else None


def _is_read_elsewhere(graph: SourceGraph, nodes: list[NodeProto], output: str) -> bool:
    """Whether keys or scores are used for more, so that they would be computed twice."""
    costly: set[str] = set()
    for node in nodes:
        if node.op_type == "MatMul" or not costly.isdisjoint(node.input):
            costly.update(node.output)
    inside = set(map(id, nodes))
    return any(
        name in graph.outputs or any(id(node) not in inside for node, _ in graph.readers(name))
        for name in costly - {output}
    )


def _node(op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], output, **attributes)
