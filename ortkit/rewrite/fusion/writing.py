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
from ortkit.rewrite.fusion.matching import CACHED_KEYS, Block, Kind, Mask


class Writer:
    """Give it blocks in running order, since later ones use the first one's masks."""

    def __init__(self, layouts: Layouts) -> None:
        self.nodes: list[NodeProto] = []
        self._layouts, self._prefix = layouts, ""
        self._biases: dict[object, str] = {}

    def write(self, block: Block, scope: Scope) -> None:
        self._prefix, kind = f"{block.output}/fused", block.kind
        operands = [each.value for each in (block.query, block.key, block.value)]
        if kind.keys == CACHED_KEYS and kind.scale != 1:
            # The runtime's quick product of a single row, as in decoding, takes no scale.
            operands[0] = self._add("Mul", [operands[0], self._constant(kind.scale)])
            kind = kind._replace(scale=1)
        if block.masks:
            sizes = self._layouts.size(block.query, "S"), self._layouts.size(block.key, "T")
            if (key := (block.masks, sizes, scope)) not in self._biases:
                self._biases[key] = self._bias(block)
            operands.append(self._biases[key])
        self.nodes.append(attention(kind, operands, result := self._prefix))
        if block.clears_nan:
            self._add("Where", [self._add("IsNaN", [result]), self._constant(0.0), result])
        self.nodes[-1].output[0] = block.output

    def _bias(self, block: Block) -> str:
        """The sum of the masks, for each query and key. The operator broadcasts neither."""
        total, *others = map(self._added, block.masks)
        for other in others:
            total = self._add("Add", [total, other])
        sizes = self._length(block.query, "S"), self._length(block.key, "T")
        shape = self._add("Concat", [self._constant([1, 1]), *sizes], axis=0)
        return self._add("Expand", [total, shape])

    def _added(self, mask: Mask) -> str:
        if not mask.choices:
            return mask.value
        return self._add("Where", [mask.value, *map(self._constant, mask.choices)])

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
