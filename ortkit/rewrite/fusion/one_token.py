"""Computing only the token that is read, where a model reads only its first or its last.

A classifier takes one token from its last layer. After that layer's keys and values, no step mixes
tokens, so the work on all the others is wasted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ortkit import ops
from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.ops import Trait
from ortkit.rewrite.fusion.layouts import Layouts

# An operand that is broadcast along the tokens has these too, so its size need not be known.
_ENDS = (0, -1)
_TOKENS = -2  # the axis, since the channels come last
_ONLY_FOR = "/only for "


class Tail(NamedTuple):
    """The nodes before `gather` of which only the token at `place` is ever read."""

    gather: NodeProto
    place: int
    slots: dict[str, list[int]]
    """For the output of each of them, the slots of its inputs that have tokens."""

    def name(self, value: str) -> str:
        """That of `value` with only the one token."""
        return f"{value}{_ONLY_FOR}{self.gather.output[0]}"


def name_of_whole(value: str) -> str:
    """The name that `value` had when it held every token."""
    return value.partition(_ONLY_FOR)[0]


def find_tails(layouts: Layouts, attended: Collection[str]) -> Iterator[Tail]:
    """`attended` are the results of fused attention. A tail may begin with some of them."""
    graph = layouts.graph
    for node in (each for each in graph.nodes if flow.operator_name(each) == "Gather"):
        rank, place = len(layouts.shape(node.input[0])), layouts.number(node.input[1])
        is_of_tokens = rank > 2 and attribute(node, "axis", 0) in (_TOKENS, rank + _TOKENS)
        if is_of_tokens and place is not None and place in _ENDS:
            slots = _behind(layouts, node, attended)
            if any(graph.producer(value, "MatMul") for value in slots):
                yield Tail(node, int(place), slots)


def narrowed(layouts: Layouts, tail: Tail) -> Iterator[NodeProto]:
    """The nodes that take a tail's place, but for its attention."""
    for value, slots in {**tail.slots, tail.gather.output[0]: [0]}.items():
        if slots:
            node = NodeProto.FromString(layouts.graph.made_by[value].SerializeToString())
            for slot in slots:
                whole, node.input[slot] = node.input[slot], tail.name(node.input[slot])
                if whole not in tail.slots:
                    yield from picking(tail, whole, _TOKENS)
            if value in tail.slots:
                node.output[0] = tail.name(value)
            yield node


def picking(tail: Tail, value: str, axis: int) -> list[NodeProto]:
    """The nodes that make `tail.name(value)` from the whole of `value`."""
    name, place = tail.name(value), numpy_helper.from_array(np.array([tail.place], np.int64))
    index = f"{name}/index"
    return [
        helper.make_node("Constant", [], [index], index, value=place),
        helper.make_node("Gather", [value, index], [name], name, axis=axis),
    ]


def _behind(layouts: Layouts, gather: NodeProto, attended: Collection[str]) -> dict[str, list[int]]:
    graph, found = layouts.graph, {gather.output[0]: [0]}
    for node in reversed(graph.nodes):
        value = node.output[0] if len(node.output) == 1 else ""
        readers = graph.readers(value) if value and value not in graph.outputs else []
        if readers and all(slot in found.get(each.output[0], ()) for each, slot in readers):
            slots = [] if value in attended else _slots_with_tokens(layouts, node)
            if slots is not None:
                found[value] = slots
    del found[gather.output[0]]
    return found


def _slots_with_tokens(layouts: Layouts, node: NodeProto) -> list[int] | None:
    """None unless the node is known to treat each token by itself."""
    graph, name = layouts.graph, flow.operator_name(node)
    last = (-1, len(layouts.shape(operand(node, 0))) - 1)
    if name == "MatMul":
        ranks = [len(layouts.shape(each)) for each in node.input]
        return [0] if ranks[0] >= ranks[1] == 2 else None
    if name == "ReduceMean":
        axes = attribute(node, "axes", None) or graph.integers(operand(node, 1)) or ()
        is_of_channels = len(axes) == 1 and axes[0] in last and attribute(node, "keepdims", 1)
        return [0] if is_of_channels else None
    is_norm = name == "LayerNormalization" and attribute(node, "axis", -1) in last
    if not (is_norm or ops.has(node, Trait.ELEMENTWISE)):
        return None
    shapes = {
        slot: layouts.shape(value)
        for slot, value in enumerate(node.input[:1] if name == "CastLike" else node.input)
        if value and graph.constant_shape(value) != ()
    }
    slots = [slot for slot, shape in shapes.items() if len(shape) > 1]
    return slots if slots and all(shapes.values()) else None
