"""Convolution, pooling and resampling. Where the runtime departs from the standard, so do these."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ortkit.shapes.algebra import ceil_divide, maximum, minimum
from ortkit.shapes.formula import Dim, UndecidedError
from ortkit.shapes.rules.call import Call, Dims

_DFT_AXIS_INPUT_SINCE = 20
_PLAIN_SCALE_LIMIT = 64  # scales such as 2 and 3/4, by which float32 multiplies sizes exactly


class Window(NamedTuple):
    """A window along one axis."""

    size: Dim
    kernel: Dim
    dilation: int
    stride: int
    before: int
    after: int

    @property
    def reach(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> Dim:
        """How far the window can move."""
        return self.size + self.before + self.after - self.reach


def conv(call: Call) -> list[Dims]:
    weights = call.shape(1)
    sizes = [
        ceil_divide(each.size, each.stride) if pads_to_fit(call) else each.slack // each.stride + 1
        for each in windows_of(call, weights[2:])
    ]
    return [[call.shape()[0], weights[0], *sizes]]


def pool(call: Call) -> list[Dims]:
    sizes = [_pooled(call, window) for window in windows_of(call, call.get("kernel_shape"))]
    return [[*call.shape()[:2], *sizes]] * 2  # MaxPool's indices have the same shape


def global_pool(call: Call) -> list[Dims]:
    shape = call.shape()
    return [[*shape[:2], *[1] * (len(shape) - 2)]]


def _pooled(call: Call, window: Window) -> Dim | None:
    stride, slack = window.stride, window.slack
    if pads_to_fit(call):
        return ceil_divide(window.size, stride) if window.dilation == 1 else None
    if call.get("ceil_mode"):
        steps = ceil_divide(slack, stride)
        # One window is dropped if it would start in the padding at the end.
        return minimum(steps + 1, maximum(steps, ceil_divide(window.size + window.before, stride)))
    # The runtime rounds towards zero, which matters when the window is larger than the input.
    # Such an input is still at least 1 long, since only the batch may be empty.
    least = slack if isinstance(slack, int) else slack - window.size + 1
    is_near = isinstance(least, int) and least > -stride
    return maximum(slack, 0 if is_near else minimum(slack + stride - 1, 0)) // stride + 1


def conv_transpose(call: Call) -> list[Dims]:
    weights = call.shape(1)
    windows = windows_of(call, weights[2:])
    extras = call.get("output_padding") or [0] * len(windows)
    sizes = [_spread(call, *each) for each in zip(windows, extras, strict=True)]
    sizes = call.get("output_shape", sizes)[-len(windows) :]
    return [[call.shape()[0], weights[1] * call.get("group", 1), *sizes]]


def _spread(call: Call, window: Window, extra: int) -> Dim | None:
    full = (window.size - 1) * window.stride + window.reach + extra
    if not pads_to_fit(call):
        return full - window.before - window.after
    return None if extra else minimum(full, window.size * window.stride)


def windows_of(call: Call, kernel: Sequence[Dim]) -> list[Window]:
    sizes = call.shape()[2:]
    ones = [1] * len(sizes)
    is_explicit = call.get("auto_pad", "NOTSET") in ("NOTSET", "")
    pads = (is_explicit and call.get("pads")) or [0] * 2 * len(sizes)
    columns = (call.get("dilations") or ones, call.get("strides") or ones)
    ends = (pads[: len(sizes)], pads[len(sizes) :])
    return [Window(*each) for each in zip(sizes, kernel, *columns, *ends, strict=True)]


def pads_to_fit(call: Call) -> bool:
    return call.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def resize(call: Call) -> list[Dims]:
    shape: list[Any] = call.shape()
    axes = call.get("axes") or range(len(shape))
    if sizes := call.argument(3):
        if call.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            if min(axes) >= 0:  # the runtime overlooks negative axes here, and onnx does not
                raise UndecidedError("it keeps an aspect ratio that is not known")
            sizes = [None] * len(sizes)
    else:
        scales = call.argument(2 if call.has(2) else 1, "scales") or []
        sizes = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = size
    return [shape]


def _scaled(size: Dim, scale: float | None) -> Dim | None:
    if scale is None:
        return None
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale)
    is_plain = max(ratio.numerator, ratio.denominator) <= _PLAIN_SCALE_LIMIT
    return size * ratio.numerator // ratio.denominator if is_plain else None


def fourier(call: Call) -> list[Dims]:
    """Given a length that it cannot read, onnx leaves a symbolic dim as it was."""
    if not call.has(1) or call.input(1).constant is not None:
        raise UndecidedError("onnx has all that it needs")
    shape: list[Any] = call.shape()
    default = -2 if call.opset >= _DFT_AXIS_INPUT_SINCE else 1
    (axis,) = call.numbers(2, "axis") or [default]
    shape[axis] = None
    shape[-1] = None if call.get("inverse") and call.get("onesided") else 2
    return [shape]
