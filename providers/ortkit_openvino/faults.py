"""The nodes that OpenVINO 2026.5 gets wrong with no error, or crashes on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from onnx import GraphProto, NodeProto, helper

if TYPE_CHECKING:
    from ortkit.shapes import Shapes

# Attributes that it ignores, each with the value that it takes them to have.
_IGNORED: dict[str, dict[str, object]] = {
    "Attention": {"left_window_size": -1, "right_window_size": -1},
    "Resize": {"antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": b"stretch"},
    "SpaceToDepth": {"mode": b"DCR"},
}
# These make a number of a NaN, which the runtime's CPU kernels pass on.
_DROP_NAN = {"Relu", "Clip", "Max", "Min", "MaxPool", "HardSigmoid", "Exp", "Softmax", "LogSoftmax"}
_PEEPHOLES, _FEWEST_AXES_MIXED_UP = 7, 4


def is_mishandled(node: NodeProto, shapes: Shapes) -> bool:
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    match node.op_type:
        case "NonMaxSuppression" | "Unique":
            return True
        case "LSTM":
            return any(node.input[_PEEPHOLES:])
        case "MaxPool" | "AveragePool":
            return _may_pool_nothing(given)
        case "Pad":  # by amounts that may leave nothing
            return not shapes.fed.isdisjoint(node.input[1:2])
        case "Tile":  # by numbers that it learns only in the run
            shape = shapes[node.output[0]].shape if node.output[0] in shapes else None
            is_fixed = all(isinstance(dim, int) for dim in shape or ())
            return shape is None or (len(shape) >= _FEWEST_AXES_MIXED_UP and not is_fixed)
    ignored = _IGNORED.get(node.op_type, {})
    return any(given.get(name, assumed) != assumed for name, assumed in ignored.items())


def _may_pool_nothing(given: Mapping[str, Any]) -> bool:
    """It keeps a last window that starts beyond the input, which ONNX drops."""
    kernel = given.get("kernel_shape", [1])
    pad = max(given.get("pads", [])[len(kernel) :], default=0)
    return bool(given.get("ceil_mode")) and max(given.get("strides", [1])) + pad > min(kernel)


def inputs_that_lose_nan(graph: GraphProto) -> set[str]:
    """The inputs in which a NaN may come out as a plausible number."""
    origins = {each.name: {each.name} for each in graph.input}
    losing: set[str] = set()
    for node in graph.node:
        reaching = {origin for name in node.input for origin in origins.get(name, ())}
        if node.op_type in ("Shape", "Size"):
            reaching = set()
        elif node.op_type == "Where":  # which is how a model fills in missing values itself
            reaching -= origins.get(node.input[0], set())
        elif node.op_type in _DROP_NAN:
            losing |= reaching
        elif any(each.HasField("g") for each in node.attribute):  # a body may read any value
            return {each.name for each in graph.input}
        origins |= dict.fromkeys(node.output, reaching)
    return losing
