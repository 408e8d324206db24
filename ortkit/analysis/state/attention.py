"""What an attention operator says about the cache that it continues."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnx import NodeProto

from ortkit import ops
from ortkit.analysis import tracing
from ortkit.analysis.equal_dims import EqualDims, head_size
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait
from ortkit.shapes.formula import Dim

_TOTAL_LENGTH, _ROTARY_TABLE = 6, 7  # operands of GroupQueryAttention
_PICKING = frozenset({"Cast", "Gather", "Identity", "Reshape", "Slice", "Squeeze"})
_ROWS = ((1,), (-1,))


class InPlace(NamedTuple):
    """How to size the one buffer of a cache that its operator updates in place."""

    total_from: str
    """The input that says how many tokens there are after a step: a mask, or else that number."""
    positions: int | None
    """How many positions the operator's rotary table has."""
    ignores_padding: bool = False
    """Whether zeros after the end of the mask change no result."""


def attention_behind(graph: Graph, output: str, name: str) -> tracing.Origin | None:
    """The attention operator that takes the input `name` as its past, and gives `output`."""
    for origin in tracing.origins(graph, output):
        pasts = (each.value for each in tracing.origins(graph, origin.continued))
        if origin.node and ops.has(origin.node, Trait.ATTENTION) and name in pasts:
            is_full_length = attribute(origin.node, "past_present_share_buffer")
            return None if is_full_length else origin
    return None


def added_by_a_step(origin: tracing.Origin, equal_dims: EqualDims) -> list[Dim | None]:
    """The last four dims of what a step appends: batch, heads, tokens and head size."""
    node = origin.node
    assert node is not None
    query, own = equal_dims.shape(node.input[0]), equal_dims.shape(operand(node, origin.slot))
    heads = attribute(node, "kv_num_heads") or attribute(node, "num_heads")
    is_grouped = origin.operator == tracing.GROUP_QUERY_ATTENTION
    is_projected = len(ops.of(node).state) == 1  # its operands are weights
    if len(own) == 4:
        return list(own)
    if len(own) == 3 and heads and not is_projected:
        return [own[0], heads, own[1], own[2] and own[2] // heads]
    if len(query) != 3:
        return [None] * 4
    return [query[0], heads, query[1], head_size(node, query) if is_grouped else None]


def may_share_a_buffer(graph: Graph, origin: tracing.Origin, name: str) -> bool:
    """Whether the operator can write its present over its past, which is the input `name`."""
    if origin.node is None or origin.operator != tracing.GROUP_QUERY_ATTENTION:
        return False
    # Any other reader would see the spare length, or the contents change under it.
    is_alone = len(graph.readers(name)) == 1 and not graph.readers(origin.value)
    is_direct = origin.continued == name and origin.value in graph.outputs
    return is_alone and is_direct and not attribute(origin.node, "sliding_window_cache")


def in_place(
    graph: Graph, origin: tracing.Origin, name: str, fed: Mapping[str, TensorSpec]
) -> InPlace | None:
    """None unless past and present can be one buffer, longer than the tokens that it holds."""
    node = origin.node
    if node is None or not may_share_a_buffer(graph, origin, name):
        return None
    sources = tracing.upstream(graph, operand(node, _TOTAL_LENGTH), by_shape=True)
    if len(sources) != 1 or not sources <= fed.keys():
        return None
    [source] = sources
    if len(fed[source].shape or ()) == 2:
        return InPlace(source, _positions(graph, node), _ignores_padding(graph, source))
    is_the_number = [o.value for o in tracing.origins(graph, node.input[_TOTAL_LENGTH])] == [source]
    return InPlace(source, _positions(graph, node)) if is_the_number else None


def window_of(origin: tracing.Origin) -> int | None:
    """The size of the cache, if the operator keeps only a sliding window in it."""
    node = origin.node
    if node is None or not attribute(node, "sliding_window_cache"):
        return None
    return int(attribute(node, "local_window_size", 0))


def is_scattered_into(graph: Graph, output: str, name: str) -> bool:
    """Whether TensorScatter makes the output from the input, whose contents nothing else reads."""
    node = graph.producer(output, "TensorScatter")
    readers = [each for each in graph.readers(name) if each[0].op_type != "Shape"]
    return node is not None and readers == [(node, 0)]


def _ignores_padding(graph: Graph, mask: str) -> bool:
    """Whether the mask's rows are only summed, and its length is only an upper bound."""

    def is_only_a_bound(value: str) -> bool:
        return value not in graph.outputs and all(
            is_only_a_bound(node.output[0])
            if node.op_type in _PICKING
            else (node.op_type, slot) == ("GroupQueryAttention", _TOTAL_LENGTH)
            for node, slot in graph.readers(value)
        )

    def is_unaffected(node: NodeProto) -> bool:
        if node.op_type == "ReduceSum":
            return tuple(graph.integers(operand(node, 1)) or attribute(node, "axes", ())) in _ROWS
        if node.op_type == "Shape":
            return is_only_a_bound(node.output[0])
        return node.op_type in ("Cast", "Identity") and _ignores_padding(graph, node.output[0])

    return mask not in graph.outputs and all(is_unaffected(n) for n, _ in graph.readers(mask))


def _positions(graph: Graph, node: NodeProto) -> int | None:
    return next(iter(graph.constant_shape(operand(node, _ROTARY_TABLE)) or ()), None)
