"""The copy of a model that the optimiser is shown, and which is never run.

The optimiser knows a few spellings of a mask and of a scale, and takes each to mean the usual
thing. So the copy has neither: the real mask is put back later, and the audit checks the scale.
It also expects every bias, so those that the model lacks are there as zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortkit.model import flow
from ortkit.model.graph import operand
from ortkit.model.reading import external_tensors, set_inline, stored_bytes
from ortkit.rewrite.fusion.source_graph import SourceGraph

_MOST_MASKS = 2
_PROJECTIONS = 3  # query, key and value


class Scores(NamedTuple):
    """What goes into an attention's Softmax: query times key, scaled, plus any masks."""

    query: NodeProto
    """The Transpose that puts its heads before its tokens."""
    key: NodeProto
    masks: tuple[str, ...]
    """Whatever is added: padding, causality, a position bias."""


def read_scores(graph: SourceGraph, value: str, depth: int = _MOST_MASKS) -> Scores | None:
    """How `value` is made, if it is the scores of an attention."""
    if depth and (add := graph.producer(value, "Add")):
        for rest, mask in (add.input, reversed(add.input)):
            if scores := read_scores(graph, rest, depth - 1):
                return scores._replace(masks=(*scores.masks, mask))
    elif product := graph.producer(_unscaled(graph, value), "MatMul"):
        query, key = (graph.producer(_unscaled(graph, side), "Transpose") for side in product.input)
        if query and key:
            return Scores(query, key, ())
    return None


def attentions(graph: SourceGraph) -> list[tuple[NodeProto, Scores]]:
    """Each Softmax that looks like an attention's."""
    return [
        (node, scores)
        for node in graph.model.graph.node
        if flow.operator_name(node) == "Softmax" and (scores := read_scores(graph, node.input[0]))
    ]


def sketch(graph: SourceGraph) -> ModelProto:
    made_by = dict(graph.made_by)
    zeros: list[TensorProto] = []
    for node in graph.model.graph.node:
        if width := _width_of_missing_bias(graph, node):
            name = f"{node.output[0]}/bias"
            zeros.append(numpy_helper.from_array(np.zeros(width, np.float32), name))
            made_by.update(flow.producers(_with_bias(node, name)))
    for softmax, scores in attentions(graph):
        made_by.update(flow.producers(_plain_softmax(softmax, scores)))
        made_by.update(flow.producers(_stating_heads(graph, scores.query)))
    nodes = flow.nodes_behind(graph.outputs, made_by)
    read = {name for node in nodes for name in flow.reads(node)}
    weights = (each for each in (*graph.weights.values(), *zeros) if each.name in read)
    shown = [each for each in weights if _is_needed(graph, each)]
    hidden = sorted(read - made_by.keys() - {each.name for each in shown})
    inputs = [helper.make_empty_tensor_value_info(name) for name in hidden]
    model = graph.model_of(nodes, inputs, graph.outputs, shown)
    for tensor in external_tensors(model):
        set_inline(tensor, stored_bytes(tensor, graph.external.folder))
    return model


def _unscaled(graph: SourceGraph, value: str) -> str:
    while scaling := graph.producer(value, "Mul", "Div"):
        value = scaling.input[0]
    return value


def _width_of_missing_bias(graph: SourceGraph, node: NodeProto) -> int | None:
    """The size of the bias that a normalisation or an attention's projection lacks, if any."""
    name, weight = flow.operator_name(node), graph.weights.get(operand(node, 1))
    if weight is None or not weight.dims:
        return None
    if name == "LayerNormalization":
        return None if operand(node, 2) else int(weight.dims[-1])
    if name != "MatMul":
        return None
    readers = [each for each, _ in graph.readers(node.output[0])]
    adds = [each for each in readers if each.op_type == "Add"]
    has_bias = any(_is_constant(graph, value) for add in adds for value in add.input)
    borders_heads = graph.producer(node.input[0], "Reshape") or any(
        each.op_type == "Reshape" for each in readers
    )
    return int(weight.dims[-1]) if borders_heads and not has_bias else None


def _is_constant(graph: SourceGraph, value: str) -> bool:
    while copy := graph.producer(value, "Identity"):  # as PyTorch shares equal weights
        value = copy.input[0]
    return value in graph.weights or graph.producer(value, "Constant") is not None


def _with_bias(node: NodeProto, bias: str) -> list[NodeProto]:
    if node.op_type == "MatMul":
        product = f"{bias}/product"
        return [
            helper.make_node("MatMul", node.input, [product]),
            helper.make_node("Add", [bias, product], node.output),
        ]
    biased = helper.make_node(node.op_type, [*node.input[:2], bias], node.output)
    biased.attribute.extend(node.attribute)
    return [biased]


def _plain_softmax(softmax: NodeProto, scores: Scores) -> list[NodeProto]:
    """The scores and Softmax in the form that every optimiser version reads as unmasked."""
    product, one, scaled = (f"{softmax.output[0]}/{part}" for part in ("product", "one", "scaled"))
    return [
        helper.make_node("MatMul", [scores.query.output[0], scores.key.output[0]], [product]),
        constant(one, np.array(1, np.float32)),
        helper.make_node("Div", [product, one], [scaled]),
        helper.make_node("Softmax", [scaled], softmax.output),
    ]


def _stating_heads(graph: SourceGraph, query: NodeProto) -> list[NodeProto]:
    """The query's Reshape with the inferred heads as a constant, where the optimiser reads them."""
    reshape = graph.producer(query.input[0], "Reshape")
    heads = (graph.float_shape(query.input[0]) or ())[2:]
    if reshape is None or len(heads) != 2 or not all(isinstance(dim, int) for dim in heads):
        return []
    shape = f"{reshape.output[0]}/heads"
    return [
        constant(shape, np.array([0, 0, *heads], np.int64)),
        helper.make_node("Reshape", [reshape.input[0], shape], reshape.output),
    ]


def constant(name: str, values: np.ndarray) -> NodeProto:
    return helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(values))


def _is_needed(graph: SourceGraph, weight: TensorProto) -> bool:
    """Whether the optimiser reads this weight. Of the matrices, it reads only those it packs."""

    def is_projection(node: NodeProto) -> bool:
        siblings = [each.op_type for each, _ in graph.readers(node.input[0])]
        return node.op_type == "MatMul" and siblings.count("MatMul") >= _PROJECTIONS

    return len(weight.dims) < 2 or any(is_projection(n) for n, _ in graph.readers(weight.name))
