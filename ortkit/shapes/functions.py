"""A model's local functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from ortkit.model.flow import all_nodes
from ortkit.shapes.operators import plain_domain


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {plain_domain(each.domain): each.version for each in imports}


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes, and without the inputs that it omits."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    copy = onnx.FunctionProto(node=function.node)
    passed = {inner for inner, outer in zip(function.input, call.input, strict=False) if outer}
    omitted = set(function.input) - passed
    for node in list(all_nodes(copy.node)):  # not those of a graph that the call passes in
        node.input[:] = ["" if name in omitted else name for name in node.input]
        _bind_attributes(node, given)
    return list(copy.node)


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
