"""The optimiser's fused nodes, each matched to the nodes of the original that it would replace.

Here a fusion must prove that it takes every shape that those do. The audit then checks its values.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortkit.model import flow
from ortkit.model.graph import operand
from ortkit.session.fusion.original import CONTRIB_DOMAIN, Dims, Original
from ortkit.session.fusion.sketch import read_scores

_DATA_INPUTS = {"Attention": 1, "SkipLayerNormalization": 2}  # the rest must be weights
_MASK_SLOT = 5  # attention_bias, which is added to the scores just as the original's mask is
_FROM_OUTPUT_TO_SOFTMAX = ("Reshape", "Transpose", "MatMul", "Softmax")


@dataclass(frozen=True)
class Candidate:
    node: NodeProto
    """The fused operator. If there is a mask, it reads that as `widened_mask`."""
    weights: list[TensorProto]
    inputs: list[str]
    """Values of the original, all of one shape."""
    shape: Dims
    """That shape: batch, tokens and width."""
    mask: str | None
    replaced: list[NodeProto]

    @property
    def outputs(self) -> list[str]:
        return list(filter(None, self.node.output))

    @property
    def widened_mask(self) -> str:
        return operand(self.node, _MASK_SLOT)

    def widening(self) -> list[NodeProto]:
        """Nodes that give the mask a row for each token, as the operator does not broadcast."""
        if self.mask is None:
            return []
        wide = self.widened_mask

        def constant(part: str) -> NodeProto:
            ones = numpy_helper.from_array(np.ones(2, np.int64))
            return helper.make_node("Constant", [], [f"{wide}/{part}"], value=ones)

        def step(op_type: str, inputs: list[str], output: str, **attributes: int) -> NodeProto:
            return helper.make_node(op_type, inputs, [output], output, **attributes)  # type: ignore[arg-type]

        return [
            constant("ones"),
            step("Shape", self.inputs, f"{wide}/shape"),
            step("Gather", [f"{wide}/shape", f"{wide}/ones"], f"{wide}/square"),
            step("Concat", [f"{wide}/ones", f"{wide}/square"], f"{wide}/target", axis=0),
            step("Expand", [self.mask, f"{wide}/target"], wide),
        ]


def candidates(original: Original, proposal: ModelProto) -> Iterator[Candidate]:
    constants = {tensor.name: tensor for tensor in proposal.graph.initializer}
    for node in proposal.graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
    for node in proposal.graph.node:
        is_fused = node.domain == CONTRIB_DOMAIN and node.op_type in _DATA_INPUTS
        if is_fused and (candidate := _match(original, node, constants)):
            yield candidate


def _match(
    original: Original, proposed: NodeProto, constants: Mapping[str, TensorProto]
) -> Candidate | None:
    count = _DATA_INPUTS[proposed.op_type]
    inputs, outputs = list(proposed.input[:count]), list(filter(None, proposed.output))
    shape = original.float_shape(inputs[0])
    if shape is None or len(shape) != 3 or len(set(inputs)) != count:
        return None
    if any(original.float_shape(name) != shape for name in (*inputs, *outputs)):
        return None
    if any(name and name not in constants for name in proposed.input[count:]):
        return None
    is_attention = proposed.op_type == "Attention"
    mask = _mask_of(original, outputs[0]) if is_attention else None
    replaced = original.between([*inputs, mask] if mask else inputs, outputs)
    if not replaced or any(node.domain not in flow.STANDARD_DOMAINS for node in replaced):
        return None
    if is_attention and _is_read_elsewhere(original, replaced, outputs):
        return None
    node, weights = _with_own_weights(proposed, count, constants)
    if mask:
        node.input.extend([""] * (_MASK_SLOT - len(node.input)))
        node.input.append(f"{mask}/fused/{shape[1]}")  # layers with one mask share its widening
    return Candidate(node, weights, inputs, shape, mask, replaced)


def _mask_of(original: Original, output: str) -> str | None:
    """If a mask is missed here, the nodes behind the output need it, and nothing is fused."""
    for op_type in _FROM_OUTPUT_TO_SOFTMAX:
        node = original.producer(output, op_type)
        if node is None:
            return None
        output = node.input[0]
    scores = read_scores(original, node) if node else None
    return scores.mask if scores else None


def _is_read_elsewhere(original: Original, nodes: list[NodeProto], outputs: list[str]) -> bool:
    """Whether keys or scores are used for more, so that they would be computed twice."""
    costly: set[str] = set()
    for node in nodes:
        if node.op_type == "MatMul" or not costly.isdisjoint(node.input):
            costly.update(node.output)
    inside = set(map(id, nodes))
    return any(
        name in original.outputs or not inside.issuperset(map(id, original.readers[name]))
        for name in costly.difference(outputs)
    )


def _with_own_weights(
    proposed: NodeProto, first: int, constants: Mapping[str, TensorProto]
) -> tuple[NodeProto, list[TensorProto]]:
    """A copy whose names are made from its output's, and so clash with none of the original's."""
    node, weights = NodeProto(), []
    node.CopyFrom(proposed)
    node.name = f"{node.output[0]}/fused"
    for slot in range(first, len(node.input)):
        if node.input[slot]:
            weights.append(TensorProto())
            weights[-1].CopyFrom(constants[node.input[slot]])
            node.input[slot] = weights[-1].name = f"{node.name}/{slot}"
    return node, weights
