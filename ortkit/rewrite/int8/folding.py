"""Centring and smoothing a product's input at no cost, by changing the norm that makes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx import NodeProto

from ortkit import ops
from ortkit.model.graph import operand
from ortkit.ops import Trait
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.int8.calibration import Floats
from ortkit.rewrite.int8.matrices import Product
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel


class _Operand(NamedTuple):
    """A constant input of a node, with one item for each channel."""

    node: NodeProto
    slot: int

    @property
    def value(self) -> str:
        return operand(self.node, self.slot)


class Gain(NamedTuple):
    """The constants of `x * factor + shift`, in one node or in two."""

    factor: _Operand
    shift: _Operand | None

    def absorb(self, editor: Editor, centre: Floats | None, divisor: Floats, base: str) -> None:
        """Makes the result `(result - centre) / divisor`. A centre needs a shift."""
        copies: dict[str, NodeProto] = {}
        for part, each in (("gain", self.factor), ("shift", self.shift)):
            if each:
                array = editor.model.weight(each.value)
                array = array - centre if part == "shift" and centre is not None else array
                if (name := layer_name(each.node)) not in copies:
                    copies[name] = NodeProto.FromString(each.node.SerializeToString())
                    editor.add_node(copies[name])
                copies[name].input[each.slot] = editor.weight(base, part, array / divisor)


def find(model: WorkingModel, products: Sequence[Product]) -> Gain | None:
    """The gain that makes the input of these products, if nothing else would see it change."""
    width = products[0].shape[0]
    node = _private_producer(model, products[0].input.value, [each.layer for each in products])
    while node and ops.has(node, Trait.RESHAPES):  # each item keeps its place within its row
        node = _private_producer(model, node.input[0], [layer_name(node)])
    if node is None:
        return None

    def constant(node: NodeProto, slots: Sequence[int]) -> _Operand | None:
        found = (_Operand(node, slot) for slot in slots)
        return next((each for each in found if model.weight_shape(each.value) == (width,)), None)

    if (op := ops.of(node)).has(Trait.LAYER_NORM) and op.has(Trait.BROADCASTS):
        factor, shift = constant(node, [op.weight]), constant(node, [2])
        return Gain(factor, shift) if factor and (shift or not operand(node, 2)) else None
    shift = constant(node, [0, 1]) if node.op_type == "Add" else None
    if shift:
        node = _private_producer(model, node.input[1 - shift.slot], [layer_name(node)])
    factor = constant(node, [0, 1]) if node and node.op_type == "Mul" else None
    return Gain(factor, shift) if factor else None


def _private_producer(
    model: WorkingModel, value: str, readers: Collection[str]
) -> NodeProto | None:
    """The node that writes `value`, if no nodes but these read its items."""
    others = (
        node
        for node, _ in model.graph.readers(value)
        if layer_name(node) not in readers and not ops.has(node, Trait.READS_SHAPE)
    )
    node = model.graph.producer(value)
    is_first = node is not None and node.output[0] == value
    return node if is_first and value not in model.graph.outputs and not any(others) else None
