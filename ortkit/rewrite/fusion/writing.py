"""The nodes that compute blocks of attention with the runtime's MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ortkit.rewrite.bodies import Scope
from ortkit.rewrite.editing import CONTRIB_DOMAIN
from ortkit.rewrite.fusion.layouts import Layouts, View
from ortkit.rewrite.fusion.matching import CACHED_KEYS, Block, Kind
from ortkit.rewrite.fusion.one_token import Tail, picking


class Writer:
    """Give it blocks in running order, since later ones use the first one's masks."""

    def __init__(self, layouts: Layouts) -> None:
        self.nodes: list[NodeProto] = []
        self._layouts, self._prefix = layouts, ""
        self._biases: dict[object, str] = {}

    def write(self, block: Block, scope: Scope, tail: Tail | None = None) -> None:
        """With a `tail` that begins here, only its token attends."""
        self._prefix, kind = f"{block.output}/fused", block.kind
        operands = [each.value for each in (block.query, block.key, block.value)]
        if kind.keys == CACHED_KEYS and kind.scale != 1:
            # Decoding multiplies one row, and the runtime's fast path for that needs a scale of 1.
            operands[0] = self._add("Mul", [operands[0], self._constant(kind.scale)])
            kind = kind._replace(scale=1)
        if block.masks:
            sizes = self._layouts.size(block.query, "S"), self._layouts.size(block.key, "T")
            if (key := (block.masks, sizes, scope)) not in self._biases:
                self._biases[key] = self._bias(block)
            operands.append(self._biases[key])
        if tail:
            self.nodes += picking(tail, operands[0], block.query.layout.index("S"))
            operands[0] = tail.name(operands[0])
            if block.masks:
                self.nodes += picking(tail, operands[-1], -2)
                operands[-1] = tail.name(operands[-1])
        self.nodes.append(attention(kind, operands, result := self._prefix))
        if block.clears_nan:
            self._add("Where", [self._add("IsNaN", [result]), self._unattended(block), result])
        self.nodes[-1].output[0] = tail.name(block.output) if tail else block.output

    def _bias(self, block: Block) -> str:
        """What the masks make of scores of zero, for every query and every key."""
        total = ""
        for value, fill, hides in block.masks:
            if fill is None:
                total = self._add("Add", [total, value]) if total else value
            else:
                sides = [self._constant(fill), total or self._constant(0.0)]
                total = self._add("Where", [value, *(sides if hides else sides[::-1])])
        sizes = self._length(block.query, "S"), self._length(block.key, "T")
        shape = self._add("Concat", [self._constant([1, 1]), *sizes], axis=0)
        return self._add("Expand", [total, shape])

    def _unattended(self, block: Block) -> str:
        """The result for shares that are all zero. It is not zero if a value is NaN or infinite."""
        shape = self._add("Concat", [self._constant([1]), self._length(block.value, "T")], axis=0)
        mixed = self._add("MatMul", [self._add("ConstantOfShape", [shape]), block.value.value])
        width = block.kind.heads * block.kind.head_size
        return self._add("Reshape", [mixed, self._constant([0, 1, width])])

    def _length(self, view: View, letter: str) -> str:
        axis = self._constant([view.layout.index(letter)])
        return self._add("Gather", [self._add("Shape", [view.value]), axis])

    def _constant(self, items: float | list[int]) -> str:
        array: NDArray[Any] = np.array(items, np.int64 if isinstance(items, list) else np.float32)
        return self._add("Constant", [], value=numpy_helper.from_array(array))

    def _add(self, op_type: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = f"{self._prefix}/{op_type} {len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name


def attention(kind: Kind, operands: Sequence[str], output: str) -> NodeProto:
    """`operands` are the query, the key and the value, and then the bias if it is masked."""
    inputs = [*operands[:3], "", "", operands[3]] if kind.is_masked else operands
    given: dict[str, Any] = {"num_heads": kind.heads, "scale": float(kind.scale)}
    return helper.make_node(
        "MultiHeadAttention", inputs, [output], output, domain=CONTRIB_DOMAIN, **given
    )
