"""Expanding calls to a model's local functions.

`onnx.inliner` is not used: it drops default attributes, and skips functions with other opsets.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper

from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.names import plain_domain

DEEPEST_NESTING = 64
_MOST_NODES = 500_000


class Functions:
    """The local functions of one model."""

    def __init__(self, model: ModelProto) -> None:
        self._by_key = {(plain_domain(f.domain), f.name, f.overload): f for f in model.functions}

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._by_key.get((plain_domain(node.domain), node.op_type, node.overload))


def instantiate(function: FunctionProto, call: NodeProto) -> list[NodeProto]:
    """The function's nodes for one call: attributes are bound, and omitted inputs are blank."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    copy = FunctionProto(node=function.node)
    passed = {inner for inner, outer in zip(function.input, call.input, strict=False) if outer}
    omitted = set(function.input) - passed
    for node in list(flow.all_nodes(copy.node)):  # listed first, to skip graphs passed by the call
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
    return list(copy.node)


def inline(model: ModelProto, keep: Callable[[NodeProto], bool] = lambda _: False) -> ModelProto:
    """A model with every call expanded, except those that `keep` accepts. Raises ModelError."""
    if not model.functions:
        return model
    functions, nodes_left = Functions(model), _MOST_NODES

    def expand(graph: GraphProto, outer_depth: int) -> None:
        nonlocal nodes_left
        pending, nodes = [(node, outer_depth) for node in reversed(graph.node)], []
        while pending:
            node, depth = pending.pop()
            if depth > DEEPEST_NESTING or (nodes_left := nodes_left - 1) < 0:
                raise ModelError(
                    "The model's local functions call themselves, or expand to too many nodes. "
                    "Export it again."
                )
            if (function := functions.called_by(node)) and not keep(node):
                renamed = _renamed(function, node)
                graph.value_info.extend(renamed.value_info)
                pending += [(each, depth + 1) for each in reversed(instantiate(renamed, node))]
            else:
                for body in flow.bodies(node):
                    expand(body, depth)
                nodes.append(node)
        flow.replace_nodes(graph, nodes)

    flat = ModelProto()
    flat.CopyFrom(model)
    expand(flat.graph, 0)
    # ONNX lets a function's opsets differ from the model's only where no operator changes.
    opsets = flow.opset_versions(*model.functions, model)
    del flat.functions[:], flat.opset_import[:]
    flat.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    return flat


def inline_branch(node: NodeProto, branch: GraphProto) -> list[NodeProto]:
    """The nodes that stand for an If which is known to take `branch`."""
    weights = [helper.make_node("Constant", [], [w.name], value=w) for w in branch.initializer]
    weights += [
        helper.make_node("Constant", [], [w.values.name], sparse_value=w)
        for w in branch.sparse_initializer
    ]
    captured = flow.reads(helper.make_node("If", [], [], then_branch=branch))
    results = [value.name for value in branch.output]
    function = FunctionProto(
        name="If", input=captured, output=results, node=[*weights, *branch.node]
    )
    return list(_renamed(function, helper.make_node("If", captured, node.output)).node)


def _renamed(function: FunctionProto, call: NodeProto) -> FunctionProto:
    """A copy that uses the call's input and output names, and prefixes all its other names."""
    prefix = f"{next(filter(None, call.output), '')}/{function.name}/"
    names = {
        inner: outer for inner, outer in zip(function.input, call.input, strict=False) if outer
    }
    aliases = []  # for outputs that are also inputs, or that are listed twice
    for inner, outer in zip(function.output, call.output, strict=False):
        if outer and names.setdefault(inner, outer) != outer:
            aliases.append(helper.make_node("Identity", [names[inner]], [outer]))

    def rename(name: str) -> str:
        return str(names.get(name, name and prefix + name))

    copy = FunctionProto()
    copy.CopyFrom(function)
    copy.input[:] = map(rename, function.input)
    values = list(copy.value_info)
    for node in flow.all_nodes(copy.node):
        node.name = node.name and prefix + node.name
        for listed in (node.input, node.output):
            listed[:] = [rename(name) for name in listed]
        for body in flow.bodies(node):
            values += [*body.input, *body.output, *body.value_info, *body.initializer]
            values += [sparse.values for sparse in body.sparse_initializer]
    for value in values:
        value.name = rename(value.name)
    copy.node.extend(aliases)
    return copy
