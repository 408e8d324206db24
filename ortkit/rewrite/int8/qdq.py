"""Writing an int8 model as float operators between QuantizeLinear and DequantizeLinear pairs.

Most providers have no kernels for the runtime's integer operators, and fuse such pairs into their
own. The scales, the weights and the checks are those of the model that is converted.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, version_converter

from ortkit.errors import ModelError
from ortkit.model.graph import operand
from ortkit.plugin.records import SessionConfig
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.guards.deferred import with_guards_last
from ortkit.rewrite.int8.scales import Scale
from ortkit.rewrite.working import WorkingModel

_FIRST_OPSET_WITH_AXIS = 13
_MOST_GROWTH = 2


def ready_for_pairs(model: WorkingModel) -> WorkingModel:
    """The model in an opset whose DequantizeLinear takes a scale for each channel."""
    if model.opset >= _FIRST_OPSET_WITH_AXIS:
        return model
    try:
        proto = version_converter.convert_version(model.proto, _FIRST_OPSET_WITH_AXIS)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelError(
            f"This provider's int8 needs opset {_FIRST_OPSET_WITH_AXIS}, and the model cannot be "
            f"converted from opset {model.opset}: {error}. Export it with a later opset."
        ) from error
    return model.with_proto(proto)


def as_pairs(
    original: WorkingModel, lowered: WorkingModel, peaks: Mapping[str, float], config: SessionConfig
) -> WorkingModel:
    """`lowered`, which the int8 pass made from `original`, without integer operators.

    `peaks` has the largest size that calibration saw in each input.
    """
    # A provider's Relu may turn a NaN into 0, so each input is checked to be finite. In float16
    # the other checks overflow, and an NPU has no infinity to show it, so sizes are checked too.
    growth = _MOST_GROWTH if config.precision == "float16" else math.inf
    limits = {name: peak * growth if peak else math.inf for name, peak in peaks.items()}
    # A pair is fused only if its scale is a constant, so no scale may wait for a check.
    model = with_guards_last(lowered, original, limits)
    writer = _Writer(model, symmetric=config.symmetric_int8)
    untouched = {node.name for node in original.nodes}
    for node in model.nodes:
        if node.name not in untouched:
            writer.convert(node)
    return writer.editor.finish()


class _Writer:
    def __init__(self, model: WorkingModel, *, symmetric: bool) -> None:
        self.editor, self._model, self._symmetric = Editor(model, "qdq"), model, symmetric
        self._scales: dict[str, Scale] = {}
        """Of each value that the lowered model holds in bytes."""

    def convert(self, node: NodeProto) -> None:
        editor, inputs, output = self.editor, node.input, node.output[0]
        if node.op_type == "QuantizeLinear":
            self._pair(inputs[0], self._scale(inputs[1:3]), output)
        elif node.op_type == "Reciprocal":  # which not every compiler can multiply by
            editor.add("Div", [editor.weight(output, "one", np.float32(1)), inputs[0]], output)
        elif inputs and inputs[0] in self._scales:
            self._convert_reader(node)

    def _convert_reader(self, node: NodeProto) -> None:
        """A node that reads bytes."""
        editor, inputs, output = self.editor, node.input, node.output[0]
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        exact = editor.name(output, "exact")
        if node.op_type == "DequantizeLinear":
            editor.add("Identity", [self._rounded(inputs[0])], output)
        elif node.op_type == "QLinearConv":
            kernel = self._weight(output, inputs[3], inputs[4], axis=0)
            operands = [self._rounded(inputs[0]), kernel, self._bias(node)]
            self._saturate(editor.add("Conv", operands, exact, **given), node)
        elif node.op_type == "QLinearAdd":
            operands = [self._rounded(inputs[0]), self._rounded(inputs[3])]
            self._saturate(editor.add("Add", operands, exact), node)
        elif node.op_type == "MaxPool":
            editor.add("MaxPool", [self._rounded(inputs[0])], exact, **given)
            self._pair(exact, self._scales[inputs[0]], output)
        elif node.op_type == "MatMulIntegerToFloat":
            operands = [
                self._rounded(inputs[0]),
                self._weight(output, inputs[1], inputs[3], axis=1),
            ]
            bias = operand(node, 6)
            editor.add("MatMul", operands, exact if bias else output)
            if bias:
                editor.add("Add", [exact, bias], output)
        elif node.op_type == "Cast":  # by which a check reads the bytes
            for comparison, _ in self._model.graph.readers(output):
                self._compare(comparison, inputs[0])
        else:
            raise ModelError(f"{node.op_type} has no form with QuantizeLinear pairs.")

    def _compare(self, node: NodeProto, stored: str) -> None:
        """A comparison of bytes with a number, as one of the values that they stand for."""
        editor, (step, zero), output = self.editor, self._scales[stored], node.output[0]
        # A little nearer zero, so that bfloat16 can still tell the last byte from the limit.
        limit = (self._model.weight(node.input[1]) - np.float32(zero)) * step * (1 - 2**-8)
        limits = editor.weight(output, "limit", np.float32(limit))
        editor.add(node.op_type, [self._rounded(stored), limits], output)

    def _scale(self, names: Sequence[str]) -> Scale:
        step, zero = map(self._model.graph.constant, names)
        if step is None or zero is None:
            raise ModelError(
                "This provider's int8 cannot check the range of a layer inside an If, a Loop or a "
                "Scan. Name those layers with --keep-float."
            )
        return Scale(np.float32(step), np.uint8(zero))

    def _rounded(self, stored: str) -> str:
        """The float value that stands for one in bytes."""
        return self.editor.name(stored, "rounded")

    def _saturate(self, value: str, node: NodeProto) -> None:
        """Rounds the result of a node that may have taken in a Relu."""
        scale, stored = self._scale(node.input[6:8]), node.output[0]
        if self._symmetric and not scale.zero:
            value = self.editor.add("Relu", [value], self.editor.name(stored, "rectified"))
        self._pair(value, scale, stored)

    def _pair(self, value: str, scale: Scale, stored: str) -> None:
        editor, self._scales[stored] = self.editor, scale
        step, zero = scale
        written: dict[str, Any] = scale._asdict()
        if self._symmetric:
            written = {"step": np.float32(step * max(zero, 255 - zero) / 127), "zero": np.int8(0)}
        operands = [editor.weight(stored, *each) for each in written.items()]
        editor.add("QuantizeLinear", [value, *operands], stored)
        editor.add("DequantizeLinear", [stored, *operands], self._rounded(stored))

    def _weight(self, layer: str, weight: str, steps: str, axis: int) -> str:
        editor = self.editor
        zeros = np.zeros(self._model.weight_shape(steps) or (), np.int8)
        operands = [weight, steps, editor.weight(layer, "zeros", zeros)]
        return editor.add("DequantizeLinear", operands, editor.name(layer, "weight"), axis=axis)

    def _bias(self, convolution: NodeProto) -> str:
        editor, (value, *_, bias) = self.editor, convolution.input
        steps = self._model.weight(convolution.input[4]) * self._scales[value].step
        if self._symmetric:
            return editor.weight(bias, "float", self._model.weight(bias).astype(np.float32) * steps)
        operands = [bias, editor.weight(bias, "steps", steps)]
        return editor.add("DequantizeLinear", operands, editor.name(bias, "float"), axis=0)
