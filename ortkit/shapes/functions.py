"""A model's local functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx

from ortkit.model.flow import bodies
from ortkit.shapes.operators import plain_domain


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {plain_domain(each.domain): each.version for each in imports}


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    copy = onnx.FunctionProto(node=function.node)
    _bind(copy.node, given)
    return list(copy.node)


def _bind(nodes: Iterable[onnx.NodeProto], given: Mapping[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for body in bodies(node):
            _bind(body.node, given)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
