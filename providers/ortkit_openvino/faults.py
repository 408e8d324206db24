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
_DROP_NAN |= {"Celu", "ReduceLogSumExp"}
_GIVE_NO_NAN = {"Shape", "Size", "IsNaN", "IsInf", "Equal"}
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
    origins = {each.name: {each.name} for each in graph.input}  # whose NaNs each value may hold
    tested: dict[str, set[str]] = {}  # whose NaNs each condition finds
    unmade = {name for node in graph.node for name in node.output if name}
    losing: set[str] = set()
    for node in graph.node:
        # A body may read any value, and a node that is out of order reads one not yet followed.
        if any(each.HasField("g") for each in node.attribute) or not unmade.isdisjoint(node.input):
            return {each.name for each in graph.input}
        reaching = {origin for name in node.input for origin in origins.get(name, ())}
        if node.op_type in ("IsNaN", "Equal") and len(set(node.input)) == 1:
            tested[node.output[0]] = reaching
        elif node.op_type in ("Not", "And", "Or", "Cast", "Expand"):
            tested[node.output[0]] = {each for name in node.input for each in tested.get(name, ())}
        elif node.op_type == "Where":  # which is how a model fills in missing values itself
            reaching -= tested.get(node.input[0], set())
        elif node.op_type in _DROP_NAN:
            losing |= reaching
        origins |= dict.fromkeys(node.output, set() if node.op_type in _GIVE_NO_NAN else reaching)
        unmade.difference_update(node.output)
    return losing
