"""Telling apart the values that sibling bodies, such as an If's branches, give one name."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from onnx import GraphProto, ModelProto

from ortkit.model import flow
from ortkit.model.graph import Graph

_RENAMED: WeakKeyDictionary[Graph, Graph | None] = WeakKeyDictionary()


def with_distinct_names(graph: Graph) -> Graph:
    """A graph in which each name is one value. Those at the top level keep their names."""
    if graph not in _RENAMED:
        _RENAMED[graph] = None
        if any(node.op_type == "BodyOutput" for node in graph.nodes):
            model = ModelProto()
            model.CopyFrom(graph.model)
            _rename(model.graph, {}, set())
            _RENAMED[graph] = Graph(model)
    return _RENAMED[graph] or graph


def _rename(graph: GraphProto, outer: Mapping[str, str], taken: set[str]) -> None:
    made = [name for node in graph.node for name in node.output if name]
    names = dict(outer)
    for name in {*(value.name for value in graph.input), *flow.weight_names(graph), *made}:
        names[name] = f"{name}#{len(taken)}" if name in taken else name
        taken.add(names[name])
    sparse = [each.values for each in graph.sparse_initializer]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        if names.get(value.name, value.name) != value.name:
            value.name = names[value.name]
    for node in graph.node:
        for listed in (node.input, node.output):
            for slot, name in enumerate(listed):
                if names.get(name, name) != name:
                    listed[slot] = names[name]
        for body in flow.bodies(node):
            _rename(body, names, taken)
