"""Centring and smoothing a product's input at no cost, by changing the weights that make it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from ortkit import ops
from ortkit.model import flow
from ortkit.model.graph import operand
from ortkit.ops import Trait
from ortkit.rewrite.editing import CONTRIB_DOMAIN, Editor
from ortkit.rewrite.int8.calibration import Floats
from ortkit.rewrite.int8.matrices import Product
from ortkit.rewrite.precision import layer_name
from ortkit.rewrite.working import WorkingModel

_VALUE, _BIAS, _PAST_VALUE = 2, 3, 7  # of a MultiHeadAttention


class Fold(NamedTuple):
    """A path to a product's input, from either a gain with its shift or an earlier product."""

    nodes: Sequence[NodeProto]
    """In their order. No other node reads the items of their results."""
    gain: str = ""
    shift: str = ""
    source: Product | None = None

    @property
    def can_centre(self) -> bool:
        return bool(self.shift) and all(node.op_type != "Relu" for node in self.nodes)

    def write(
        self, editor: Editor, centre: Floats | None, divisor: Floats, base: str
    ) -> dict[str, str]:
        """Copies the path so that it gives `(input - centre) / divisor`, and returns the new names.

        A name that the original has must keep its meaning, as tools compare values by name.
        The caller divides the columns of the `source`, and writes its result under its new name.
        """
        model = editor.model
        values = [self.source.output] if self.source else []
        values += [node.output[0] for node in self.nodes]
        names = {value: editor.name(base, f"folded/{index}") for index, value in enumerate(values)}
        measuring = [
            node
            for value in values
            for node, _ in model.graph.readers(value)
            if ops.has(node, Trait.READS_SHAPE)
        ]
        if self.gain:
            names[self.gain] = editor.weight(base, "gain", model.weight(self.gain) / divisor)
        if self.shift:
            shift = model.weight(self.shift) - (0 if centre is None else centre)
            names[self.shift] = editor.weight(base, "shift", shift / divisor)
        for node in (*self.nodes, *measuring):
            copy = NodeProto.FromString(node.SerializeToString())
            for listed in (copy.input, copy.output):
                listed[:] = [names.get(name, name) for name in listed]
            editor.add_node(copy)
        return names


def find(readers: Sequence[Product], sources: Mapping[str, Product]) -> Fold | None:
    """The path to the input of `readers`. `sources` are the products in int8, by their outputs."""
    model, value, width = readers[0].model, readers[0].input.value, readers[0].shape[0]
    path: list[NodeProto] = []
    allowed = [each.layer for each in readers]
    while node := _private_producer(model, value, allowed):
        if source := sources.get(value):
            is_aligned = source.shape[1] == width and source.node.op_type != "Attention"
            return Fold(path, source=source) if is_aligned else None
        path.insert(0, node)
        if ops.has(node, Trait.RESHAPES) or flow.operator_name(node) == "Relu":
            value, allowed = node.input[0], [layer_name(node)]
        elif _mixes_only_rows(node) and node.input[_VALUE] in sources:
            value, allowed = node.input[_VALUE], [layer_name(node)]
        else:
            return _from_gain(model, path, width)
    return None


def _from_gain(model: WorkingModel, path: list[NodeProto], width: int) -> Fold | None:
    """The path, if it starts with a norm, a Mul, or an Add after a Mul."""

    def channels(*values: str) -> str:
        return next((each for each in values if model.weight_shape(each) == (width,)), "")

    node, gain, shift = path[0], "", ""
    if (op := ops.of(node)).has(Trait.LAYER_NORM) and op.has(Trait.BROADCASTS):
        shift = operand(node, op.bias) if op.bias else ""
        gain = channels(node.input[op.weight]) if channels(shift) == shift else ""
    elif flow.operator_name(node) == "Add" and (shift := channels(*node.input)):
        scaled = node.input[node.input[0] == shift]
        if before := _private_producer(model, scaled, [layer_name(node)]):
            node, path = before, [before, *path]
    if flow.operator_name(node) == "Mul":
        gain = channels(*node.input)
    return Fold(path, gain, shift) if gain and gain != shift else None


def _mixes_only_rows(node: NodeProto) -> bool:
    """Whether this is attention that passes on any scaling of its values' channels."""
    if flow.operator_name(node) != f"{CONTRIB_DOMAIN}.MultiHeadAttention":
        return False
    return not operand(node, _BIAS) and not operand(node, _PAST_VALUE)


def _private_producer(
    model: WorkingModel, value: str, readers: Collection[str]
) -> NodeProto | None:
    """The node that writes `value` alone, if its items are read only by these nodes, once each."""
    found = [
        layer_name(node)
        for node, _ in model.graph.readers(value)
        if not ops.has(node, Trait.READS_SHAPE)
    ]
    is_private = sorted(found) == sorted(readers) and value not in model.graph.outputs
    node = model.graph.producer(value)
    return node if is_private and node and list(filter(None, node.output)) == [value] else None
