"""The bodies of If, Loop and Scan nodes, and which of them each value belongs to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

from onnx import GraphProto, NodeProto, TensorProto

from ortkit.model import flow


@dataclass(frozen=True, eq=False)
class Scope:
    """The main graph, or a body with the node that owns it and the scope that holds that node."""

    graph: GraphProto
    owner: NodeProto = field(default_factory=NodeProto)
    """Empty for the main graph."""
    outer: Scope | None = None

    def outwards(self) -> list[Scope]:
        """This scope and those around it, ending with the main graph."""
        return [self, *(self.outer.outwards() if self.outer else ())]

    def inwards(self) -> Iterator[Scope]:
        """This scope and all inside it, each before those that it holds."""
        yield self
        for node in self.graph.node:
            for body in flow.bodies(node):
                yield from Scope(body, node, self).inwards()

    def shared_with(self, other: Scope) -> Scope:
        """The innermost scope whose values both can read."""
        theirs = other.outwards()
        return next(each for each in self.outwards() if each in theirs)


def scopes(top: GraphProto) -> list[Scope]:
    return list(Scope(top).inwards())


def scope_of(top: GraphProto) -> dict[str, Scope]:
    """For each value, the scope that defines it. Of two with one name, the outer counts."""
    return {
        name: scope for scope in reversed(scopes(top)) for name in flow.defined_names(scope.graph)
    }


def running_order(graph: GraphProto) -> Iterator[NodeProto]:
    """Every node at any depth, after those that it reads from. A body comes before its owner."""
    for node in flow.in_order(graph.node):
        for body in flow.bodies(node):
            yield from running_order(body)
        yield node


def place_nodes(top: GraphProto, added: Iterable[NodeProto]) -> None:
    """Put nodes in place of those that wrote their outputs, and drop what no output depends on.

    A node that writes only new values goes in the innermost scope that holds all its readers.
    """
    every = scopes(top)
    defined_in = {name: scope for scope in every for name in flow.defined_names(scope.graph)}
    wanted_in: dict[str, Scope] = {}
    made_by = {scope: flow.producers(scope.graph.node) for scope in every}
    for node in reversed(flow.in_order(flow.producers(added).values())):
        homes = [defined_in[name] for name in node.output if name in defined_in]
        if homes := homes or [wanted_in[name] for name in node.output if name in wanted_in]:
            home = reduce(Scope.shared_with, homes)
            made_by[home] |= flow.producers([node])
            for name in flow.reads(node):
                wanted_in[name] = home.shared_with(wanted_in.get(name, home))
    for scope in reversed(every):  # inner ones first, since replacing a node copies its bodies
        outputs = (value.name for value in scope.graph.output)
        flow.replace_nodes(scope.graph, flow.nodes_behind(outputs, made_by[scope]))


def place_weights(top: GraphProto, added: Iterable[TensorProto] = ()) -> None:
    """Keep each weight that is read, once, in a scope that holds all its readers.

    A new one goes in the innermost, because the runtime lays out a Conv's kernel for speed only
    if it is in the Conv's own graph.
    """
    every = scopes(top)
    wanted_in: dict[str, Scope] = {}
    for scope in every:
        graph = scope.graph
        edges = (value.name for value in (*graph.input, *graph.output))
        for name in (*edges, *(n for node in graph.node for n in (*node.input, *node.output))):
            wanted_in[name] = scope.shared_with(wanted_in.get(name, scope))
    for scope in every:
        for listed in (scope.graph.value_info, weights := scope.graph.initializer):
            for index in reversed(range(len(listed))):
                name = listed[index].name
                home = scope.shared_with(wanted_in[name]) if name in wanted_in else None
                if home is not scope:
                    if home and listed is weights:
                        home.graph.initializer.append(listed[index])
                    del listed[index]
    for weight in added:
        if weight.name in wanted_in:
            wanted_in[weight.name].graph.initializer.append(weight)


def rename(top: GraphProto, names: Mapping[str, str]) -> None:
    """Rename values, in a graph and in its bodies."""
    for graph in (scope.graph for scope in scopes(top)):
        weights = (*graph.initializer, *(each.values for each in graph.sparse_initializer))
        for value in (*graph.input, *graph.output, *graph.value_info, *weights):
            value.name = names.get(value.name, value.name)
        for listed in (each for node in graph.node for each in (node.input, node.output)):
            listed[:] = [names.get(name, name) for name in listed]
