"""Convolutions along one axis as matrix products, so that each window has a scale of its own.

The frames of a sound differ in loudness a hundredfold. One fixed scale, as an int8 convolution has,
either rounds the quiet frames to nothing or clips the loud ones.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import numpy as np
from onnx import NodeProto

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite import affine
from ortkit.rewrite.editing import Editor
from ortkit.rewrite.precision import layer_name, weighted_layers
from ortkit.rewrite.working import WorkingModel

_PRODUCT = "/unfolded/product"
_FIRST_OPSET_WITH_RANGE, _FIRST_OPSET_WITH_INTEGER_MAX = 11, 12
_NARROWEST = 128  # with a smaller matrix, copying the windows takes longer than int8 saves


class Windows:
    """`model` has a product in place of each convolution that can be one."""

    def __init__(self, original: WorkingModel) -> None:
        self._original, editor = original, Editor(original, "unfolded")
        nodes = [node for node, reason in weighted_layers(original) if not reason]
        nodes = [node for node in nodes if _is_one_dimensional(original, node)]
        self._unfolded = [node for node in nodes if _can_unfold(original, node)]
        for node in self._unfolded:
            _unfold(editor, node)
        self.model = editor.finish() if self._unfolded else original

    def why_not(self, node: NodeProto) -> str | None:
        """A fixed scale in one of the convolutions that are left would spoil the others' work."""
        is_left = self._unfolded and _is_one_dimensional(self.model, node)
        return "it cannot have a scale for each frame" if is_left else None

    def restore(self, editor: Editor, lowered: Collection[str]) -> None:
        """Puts back those that stay in float32, where a convolution is the faster."""
        for node in self._unfolded:
            if (layer := layer_name(node)) not in lowered:
                copy = NodeProto.FromString(node.SerializeToString())
                for slot, name in enumerate(filter(None, node.input[1:]), 1):
                    weight = partial(self._original.weight, name)
                    copy.input[slot] = editor.lazy_weight(layer, f"operand/{slot}", weight)
                editor.add_node(copy)


def original_name(node: NodeProto) -> str:
    """The `layer_name` of a node, or of the convolution that it stands for."""
    return layer_name(node).removesuffix(_PRODUCT)


def _is_one_dimensional(model: WorkingModel, node: NodeProto) -> bool:
    return flow.operator_name(node) == "Conv" and len(model.weight_shape(node.input[1]) or ()) == 3


def _can_unfold(model: WorkingModel, node: NodeProto) -> bool:
    outputs, inputs, taps = model.weight_shape(node.input[1]) or ()
    return (
        model.opset >= _FIRST_OPSET_WITH_RANGE
        and min(outputs, inputs * taps) >= _NARROWEST
        and attribute(node, "group", 1) == 1
        and attribute(node, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
        and affine.is_constant(model, node)
    )


def _unfold(editor: Editor, node: NodeProto) -> None:
    layer, kernel = layer_name(node), editor.model.weight(node.input[1])
    (stride,), (dilation,) = (attribute(node, name, [1]) for name in ("strides", "dilations"))
    before, after = attribute(node, "pads", [0, 0])
    taps = np.arange(kernel.shape[2]) * dilation

    def add(op_type: str, part: str, *inputs: object, **attributes: object) -> str:
        """Inputs that are not names are integer constants."""
        names = [
            each
            if isinstance(each, str)
            else editor.weight(layer, f"{part}/{slot}", np.array(each, np.int64))
            for slot, each in enumerate(inputs)
        ]
        return editor.add(op_type, names, editor.name(layer, part), **attributes)

    rows = add("Transpose", "frames", node.input[0], perm=[0, 2, 1])
    if before or after:
        rows = add("Pad", "padded", rows, [0, before, 0, 0, after, 0])
    if len(taps) > 1 or stride > 1:
        length = add("Gather", "length", add("Shape", "shape", rows), 1)
        end = add("Sub", "end", length, taps[-1])
        if taps[-1] > before + after and editor.model.opset >= _FIRST_OPSET_WITH_INTEGER_MAX:
            end = add("Max", "some", end, 1)  # so too short an input fails, as in a convolution
        starts = add("Range", "starts", 0, end, stride)
        places = add("Add", "places", add("Reshape", "column", starts, [-1, 1]), taps)
        rows = add("Gather", "windows", rows, places, axis=1)
        rows = add("Reshape", "rows", rows, [0, 0, kernel[0].size])
    matrix = editor.weight(layer, "matrix", kernel.T.reshape(-1, len(kernel)))
    result = editor.add("MatMul", [rows, matrix], layer + _PRODUCT)
    if bias := operand(node, 2):
        result = add("Add", "biased", result, bias)
    editor.add("Transpose", [result], layer, perm=[0, 2, 1])
