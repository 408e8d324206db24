"""Finding attention in a graph, however its exporter spelt it.

A block is `softmax(scale * query @ key + masks) @ value` for each head. Every node between its
inputs and its output is accounted for, so the fused operator computes the same function.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto

from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.rewrite import bodies
from ortkit.rewrite.fusion.layouts import Layout, Layouts, View, are_equal

QUERIES = ("B", "S", "NH")
KEYS, CACHED_KEYS = ("B", "T", "NH"), ("B", "N", "T", "H")
_SCORES = ("B", "N", "S", "T")
_FIRST_OPSET_WITH_SOFTMAX_OF_ONE_AXIS = 13
_MOST_MASKS = 3
_ABSORBS_ANY_SCORE = -1e30  # in float32, adding any score to this leaves it unchanged


class Mask(NamedTuple):
    """Padding, causality or a position bias. Without a `fill`, `value` is added to the scores."""

    value: str
    fill: float | None = None
    """What takes the place of a score wherever the flags in `value` equal `hides`."""
    hides: bool = True


class Kind(NamedTuple):
    """All that a provider's kernel is told of a block."""

    heads: int
    head_size: int
    scale: float
    keys: Layout
    """That of the keys and the values: KEYS or CACHED_KEYS."""
    is_masked: bool


class Block(NamedTuple):
    kind: Kind
    query: View
    key: View
    value: View
    masks: tuple[Mask, ...]
    clears_nan: bool
    """Whether a query for which every key is hidden gets zeros, as in PyTorch's SDPA."""
    output: str


class _Scores(NamedTuple):
    product: NodeProto
    layout: Layout
    scale: float
    masks: tuple[Mask, ...]


class Matcher:
    def __init__(self, layouts: Layouts) -> None:
        self._layouts, self._graph = layouts, layouts.graph

    def blocks(self) -> Iterator[Block]:
        """In running order, including those in bodies."""
        for node in bodies.running_order(self._graph.model.graph):
            if flow.operator_name(node) == "Reshape" and (block := self._ending(node.output[0])):
                yield block

    def _ending(self, output: str) -> Block | None:
        layouts = self._layouts
        results = layouts.views(output, QUERIES)
        mixing = self._maker(results, "MatMul", ("S", "H"))
        if mixing is None or results[-1].factor != 1:
            return None
        batch = results[-1].layout[:-2]
        scores, clears_nan = self._under_softmax(mixing.input[0], (*batch, "S", "T"))
        if scores is None:
            return None
        # If anything else reads the scores, even their shape, they would be computed twice.
        inner = self._graph.downstream(
            scores.product.output, skip=[output], resized=self._graph.made_by
        )
        if not inner.isdisjoint([*self._graph.outputs, *(each.value for each in scores.masks)]):
            return None
        queries = layouts.views(scores.product.input[0], (*scores.layout[:-1], "H"))
        keys = layouts.views(scores.product.input[1], (*scores.layout[:-2], "H", "T"))
        values = [e for e in layouts.views(mixing.input[1], (*batch, "T", "H")) if e.factor == 1]
        by_head = [each for each in (*results, *queries, *keys, *values) if "N" in each.layout]
        sizes = {(layouts.size(each, "N"), layouts.size(each, "H")) for each in by_head}
        (heads, head_size), query = sizes.pop(), _earliest(queries, QUERIES)
        if sizes or not (query and isinstance(heads, int) and isinstance(head_size, int)):
            return None
        for layout in (KEYS, CACHED_KEYS):
            if (key := _earliest(keys, layout)) and (value := _earliest(values, layout)):
                scale = scores.scale * query.factor * key.factor
                kind = Kind(heads, head_size, scale, layout, bool(scores.masks))
                block = Block(kind, query, key, value, scores.masks, clears_nan, output)
                return block if 0 < scale < math.inf and self._has_one_batch(block) else None
        return None

    def _has_one_batch(self, block: Block) -> bool:
        """MatMul can broadcast one row, such as a learned query. MultiHeadAttention cannot."""
        views = block.query, block.key, block.value, View(block.output, QUERIES)
        batch, *others, results = (self._layouts.size(each, "B") for each in views)
        is_widened_by_masks = batch == 1 and results != 1
        return all(are_equal(batch, each) for each in others) and not is_widened_by_masks

    def _maker(self, views: list[View], op_type: str, last_axes: Layout) -> NodeProto | None:
        """The node behind these views, if it is of this type and works on each head's matrix."""
        wanted = ("B", "N", *last_axes), ("BN", *last_axes)
        is_by_head = bool(views) and views[-1].layout in wanted
        return self._graph.producer(views[-1].value, op_type) if is_by_head else None

    def _under_softmax(self, shares: str, layout: Layout) -> tuple[_Scores | None, bool]:
        """The scores that these shares come from, and whether NaN among them becomes zero."""
        views, clears_nan = self._layouts.views(shares, layout), False
        if where := self._maker(views, "Where", ("S", "T")):
            test = self._graph.producer(where.input[0], "IsNaN")
            is_zero = self._layouts.number(where.input[1]) == 0
            if test and test.input[0] == where.input[2] and is_zero:
                views += self._layouts.views(where.input[2], views[-1].layout)
                clears_nan = True
        softmax = self._maker(views, "Softmax", ("S", "T"))
        if softmax is None or any(each.factor != 1 for each in views):
            return None, False
        is_old = flow.opset_versions(self._graph.model)[""] < _FIRST_OPSET_WITH_SOFTMAX_OF_ONE_AXIS
        layout = views[-1].layout
        if attribute(softmax, "axis", 1 if is_old else -1) not in (-1, len(layout) - 1):
            return None, False
        return self._scores(softmax.input[0], layout, ()), clears_nan

    def _scores(self, value: str, layout: Layout, masks: tuple[Mask, ...]) -> _Scores | None:
        views = self._layouts.views(value, layout)
        if product := self._maker(views, "MatMul", ("S", "T")):
            return _Scores(product, views[-1].layout, views[-1].factor, masks)
        if views and views[-1][1:] == (_SCORES, 1) and len(masks) < _MOST_MASKS:
            for rest, mask in self._maskings(views[-1].value):
                if scores := self._scores(rest, _SCORES, (mask, *masks)):
                    return scores
        return None

    def _maskings(self, value: str) -> Iterator[tuple[str, Mask]]:
        """Each way to read `value` as other scores plus a mask."""
        if add := self._graph.producer(value, "Add"):
            for rest, mask in (add.input, reversed(add.input)):
                yield rest, Mask(mask)
        elif where := self._graph.producer(value, "Where"):
            flags, *sides = where.input
            for kept in (0, 1):
                fill = self._layouts.number(sides[1 - kept])
                if fill is not None and fill <= _ABSORBS_ANY_SCORE:
                    yield sides[kept], Mask(flags, fill, hides=bool(kept))


def _earliest(views: list[View], layout: Layout) -> View | None:
    return next((each for each in reversed(views) if each.layout == layout), None)
