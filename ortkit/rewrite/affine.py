"""Folding the arithmetic around convolutions into their weights. Answers change only by rounding.

Mobile networks are often exported with several scalar steps after each convolution, and with
hard swish as four nodes. Each step is a pass over the image, and a change of layout as well.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from ortkit.model import flow
from ortkit.model.graph import attribute, operand
from ortkit.rewrite.editing import Editor, sole_reader
from ortkit.rewrite.working import WorkingModel

_Floats = NDArray[np.float32]


class Affine(NamedTuple):
    """`output = value * gain + shift`, with a gain and a shift for each channel."""

    output: str
    gain: _Floats
    shift: _Floats


def is_constant(model: WorkingModel, convolution: NodeProto) -> bool:
    return all(model.weight_shape(name) for name in convolution.input[1:] if name)


def after(model: WorkingModel, convolution: NodeProto) -> Affine:
    """The normalisations and the arithmetic with constants that follow a Conv, as one step."""
    channels, *others = model.weight_shape(convolution.input[1]) or ()
    return _affine(model, convolution.output[0], channels, len(others) + 1)


def folded(model: WorkingModel, convolution: NodeProto) -> tuple[_Floats, _Floats]:
    """The kernel and the bias that give the output of `after`."""
    kernel, given = model.weight(convolution.input[1]), operand(convolution, 2)
    _, gain, shift = after(model, convolution)
    return (kernel.T * gain).T, (model.weight(given) if given else np.float32(0)) * gain + shift


def clip_limits(model: WorkingModel, clip: NodeProto) -> tuple[float, float] | None:
    """None unless both are constants."""
    limits = []
    for slot, name, default in ((1, "min", -np.inf), (2, "max", np.inf)):
        if (given := operand(clip, slot)) and model.weight_shape(given) is None:
            return None
        limits.append(model.weight(given).item() if given else attribute(clip, name, default))
    return limits[0], limits[1]


def fold(model: WorkingModel) -> WorkingModel | None:
    """None if there is nothing that the runtime would not fold by itself."""
    editor, is_changed = Editor(model, "folded"), False
    before: dict[str, tuple[str, Affine]] = {}
    for node in model.nodes:
        if flow.operator_name(node) != "Conv" or not is_constant(model, node):
            continue
        output = after(model, node).output
        is_last_folded = model.graph.producer(output, "Conv", "BatchNormalization") is not None
        if node.input[0] in before or not is_last_folded:
            _write_convolution(editor, node, output, before.get(node.input[0]))
            is_changed = True
        channels, *others = model.weight_shape(node.input[1]) or ()
        if swish := _write_hard_swish(editor, output, channels, len(others) + 1):
            before[swish[1].output], is_changed = swish, True
    return editor.finish() if is_changed else None


def _affine(model: WorkingModel, value: str, channels: int, rank: int) -> Affine:
    """Of a value whose axis 1 has the channels."""
    gain, shift = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    while node := sole_reader(model, value, "BatchNormalization", "Mul", "Div", "Add", "Sub"):
        if (step := _step(model, node, value, channels, rank)) is None:
            break
        value, gain, shift = step.output, gain * step.gain, shift * step.gain + step.shift
    return Affine(value, gain, shift)


def _step(
    model: WorkingModel, node: NodeProto, value: str, channels: int, rank: int
) -> Affine | None:
    one, zero = np.ones(1, np.float32), np.zeros(1, np.float32)
    if node.op_type == "BatchNormalization":
        if len(node.output) > 1 or {model.weight_shape(n) for n in node.input[1:]} != {(channels,)}:
            return None
        gain, shift, mean, variance = map(model.weight, node.input[1:])
        gain = gain / np.sqrt(variance + np.float32(attribute(node, "epsilon", 1e-5)))
        return Affine(node.output[0], gain, shift - mean * gain)
    is_first = node.input[0] == value
    shape = model.weight_shape(other := node.input[is_first])
    if shape is None or len(shape) > rank or not (is_first or node.op_type in ("Mul", "Add")):
        return None
    rows, size, *positions = (1,) * (rank - len(shape)) + shape
    if size not in (1, channels) or {rows, *positions} != {1}:
        return None
    given = model.weight(other).ravel()
    if node.op_type in ("Add", "Sub"):
        gain, shift = one, given if node.op_type == "Add" else -given
    else:
        with np.errstate(divide="ignore"):
            gain, shift = given if node.op_type == "Mul" else one / given, zero
    return Affine(node.output[0], gain, shift) if np.isfinite(gain + shift).all() else None


def _write_hard_swish(
    editor: Editor, value: str, channels: int, rank: int
) -> tuple[str, Affine] | None:
    """Rewrites `value * Clip(value + b, 0, c)`. Returns the product, and the step that follows."""
    model = editor.model
    for add in (node for node, _ in model.graph.readers(value) if node.op_type == "Add"):
        offset = _step(model, add, value, 1, rank)
        clip = sole_reader(model, add.output[0], "Clip")
        product = clip and sole_reader(model, clip.output[0], "Mul")
        low, high = (clip and clip_limits(model, clip)) or (None, 0)
        if not (offset and product and value in product.input and low == 0 < high < np.inf):
            continue
        output, gain, shift = _affine(model, product.output[0], channels, rank)
        slope = {"alpha": 1 / high, "beta": offset.shift.item() / high}
        gate = editor.add("HardSigmoid", [value], editor.name(output, "gate"), **slope)
        swish = editor.add("Mul", [value, gate], editor.name(output, "swish"))
        rest = Affine(output, gain * np.float32(high), shift)
        _write_affine(editor, swish, rest)
        return swish, rest
    return None


def _write_affine(editor: Editor, value: str, step: Affine) -> None:
    """As a normalisation, which the runtime computes without changing the image's layout."""
    if np.allclose(step.gain, 1, rtol=1e-6, atol=0) and not step.shift.any():
        editor.add("Identity", [value], step.output)
        return
    ones, zeros = np.ones_like(step.gain), np.zeros_like(step.gain)
    parts = {"gain": step.gain, "shift": step.shift, "mean": zeros, "variance": ones}
    weights = [editor.weight(step.output, *each) for each in parts.items()]
    editor.add("BatchNormalization", [value, *weights], step.output, epsilon=0.0)


def _write_convolution(
    editor: Editor, node: NodeProto, output: str, before: tuple[str, Affine] | None
) -> None:
    """It takes in the step `before` it too, unless its padding would then be shifted."""
    value, (kernel, bias) = node.input[0], folded(editor.model, node)
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    pads = any(given.get("pads", ())) or given.get("auto_pad", b"").startswith(b"SAME")
    if before and not (pads and before[1].shift.any()):
        value, (_, gain, shift) = before
        groups = given.get("group", 1)
        by_group = kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)
        gain, shift = (each.reshape(groups, 1, -1, 1) for each in (gain, shift))
        bias = bias + (by_group * shift).sum((2, 3)).ravel()
        kernel = (by_group * gain).reshape(kernel.shape)
    weights = editor.weight(output, "kernel", kernel), editor.weight(output, "bias", bias)
    editor.add("Conv", [value, *weights], output, **given)
