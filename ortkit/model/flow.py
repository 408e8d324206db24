"""How values flow between the nodes of one graph, counting those that a body captures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, GraphProto, NodeProto

from ortkit.errors import ModelError

STANDARD_DOMAINS = ("", "ai.onnx")
RANDOM_OPERATORS = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.type == AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those in their bodies at any depth."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def reads(node: NodeProto) -> list[str]:
    """The values that a node needs: its inputs, and what its bodies take from outside."""
    names = list(node.input)
    for body in bodies(node):
        own = {*(value.name for value in body.input), *weight_names(body)}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in body.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def weight_names(graph: GraphProto) -> set[str]:
    dense = {tensor.name for tensor in graph.initializer}
    return dense | {sparse.values.name for sparse in graph.sparse_initializer}


def producers(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def nodes_behind(values: Iterable[str], made_by: Mapping[str, NodeProto]) -> list[NodeProto]:
    """The nodes that `values` depend on, each after those that it reads from."""
    before: dict[int, list[int]] = {}
    found: dict[int, NodeProto] = {}
    pending = [made_by[name] for name in values if name in made_by]
    while pending:
        node = pending.pop()
        if id(node) not in found:
            sources = [made_by[name] for name in reads(node) if name in made_by]
            found[id(node)], before[id(node)] = node, [id(source) for source in sources]
            pending += sources
    try:
        return [found[key] for key in TopologicalSorter(before).static_order()]
    except CycleError as error:
        looped = describe_node(found[error.args[1][0]])
        raise ModelError(f"The graph has a cycle through {looped}. Export it again.") from None


def describe_node(node: NodeProto) -> str:
    name = node.name or next(filter(None, node.output), "")
    return f"node {name!r} ({operator_name(node)})"


def operator_name(node: NodeProto) -> str:
    return str(node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}")
