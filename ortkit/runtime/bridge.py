"""Strings, sequences and maps to and from the runtime's values.

The runtime converts these only inside `run`, and `run` cannot return bfloat16 and its kin. A
model that has both needs this detour through one-node graphs. It is slow, and seldom taken.
"""

import functools
from typing import Any

from onnx import ModelProto, TensorProto, TypeProto, helper, numpy_helper

from ortkit.errors import InputError
from ortkit.runtime.loader import CPU_RUNTIME_NAME, one_thread_settings
from ortkit.runtime.session import NativeSession
from ortkit.runtime.values import NativeValue, Place


def to_value(feed: Any, type_name: str) -> NativeValue:
    """A string array or a list of arrays, of the runtime's type `type_name`, as a value."""
    if "map(" in type_name:
        raise InputError(
            "The runtime cannot take a map in a run that returns a dtype that numpy lacks. "
            "Leave that output out with outputs=[...], or cast it to float in the model."
        )
    declared = parse_type(type_name)
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    parts = feed if isinstance(feed, list) else [feed]
    weights = [numpy_helper.from_array(part, f"part{index}") for index, part in enumerate(parts)]
    names = [weight.name for weight in weights]
    if not isinstance(feed, list):
        node = helper.make_node("Identity", names, ["value"])
    elif names:
        node = helper.make_node("SequenceConstruct", names, ["value"])
    else:
        element = declared.sequence_type.elem_type.tensor_type.elem_type
        node = helper.make_node("SequenceEmpty", [], ["value"], dtype=element)
    output = helper.make_value_info("value", declared)
    session = _open(helper.make_model(helper.make_graph([node], "bridge", [], [output], weights)))
    return session.run_values(["value"], {}, Place())[0]


def from_value(value: NativeValue) -> Any:
    """What `run` would have returned for a value that is not a numeric tensor."""
    return _echo(value.data_type()).run(["value"], {"value": value})[0]


@functools.cache
def _echo(type_name: str) -> NativeSession:
    value = helper.make_value_info("value", parse_type(type_name))
    return _open(helper.make_model(helper.make_graph([], "bridge", [value], [value])))


def _open(model: ModelProto) -> NativeSession:
    model.ir_version, model.opset_import[0].version = 9, 17
    return NativeSession(model.SerializeToString(), one_thread_settings(), [(CPU_RUNTIME_NAME, {})])


def parse_type(type_name: str) -> TypeProto:
    """From a name such as "seq(map(string,tensor(float)))"."""
    kind, _, inner = type_name.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    if kind == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(TensorProto.DataType.Value(key.upper()), parse_type(item))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)
