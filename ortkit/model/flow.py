"""How values flow between the nodes of one graph, counting those that a body captures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from ortkit.errors import ModelError
from ortkit.model.names import plain_domain, qualified_name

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


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Every node of a model, including those in bodies and local functions."""
    for owner in (model.graph, *model.functions):
        yield from all_nodes(owner.node)


def opset_versions(*owners: ModelProto | FunctionProto) -> dict[str, int]:
    """The version of each domain that these import. A later owner overrides an earlier one."""
    return {plain_domain(o.domain): o.version for owner in owners for o in owner.opset_import}


def reads(node: NodeProto) -> list[str]:
    """The values that a node needs: its inputs, and what its bodies take from outside."""
    names = list(node.input)
    for body in bodies(node):
        own = defined_names(body)
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in (*used, *(v.name for v in body.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def weight_names(graph: GraphProto) -> set[str]:
    dense = {tensor.name for tensor in graph.initializer}
    return dense | {sparse.values.name for sparse in graph.sparse_initializer}


def defined_names(graph: GraphProto) -> set[str]:
    """The values that a graph defines, without those of its bodies."""
    return {*(value.name for value in graph.input), *weight_names(graph), *producers(graph.node)}


def producers(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def in_order(nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """These nodes, each after those that it reads from. A cycle is broken, not reported."""
    listed = list(nodes)
    return _sort(listed, producers(listed), allow_cycles=True)


def nodes_behind(values: Iterable[str], made_by: Mapping[str, NodeProto]) -> list[NodeProto]:
    """The nodes that `values` depend on, in running order. Raises ModelError for a cycle."""
    return _sort([made_by[name] for name in values if name in made_by], made_by, allow_cycles=False)


def _sort(
    targets: list[NodeProto], made_by: Mapping[str, NodeProto], *, allow_cycles: bool
) -> list[NodeProto]:
    """A depth-first topological sort, which leaves a sorted list as it is."""
    done: dict[int, NodeProto] = {}
    started: set[int] = set()
    pending = [(node, False) for node in reversed(targets)]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[id(node)] = node
        elif id(node) not in started:
            started.add(id(node))
            pending.append((node, True))
            pending += [(made_by[name], False) for name in reads(node) if name in made_by]
        elif id(node) not in done and not allow_cycles:
            looped = describe_node(node)
            raise ModelError(f"The graph has a cycle through {looped}. Export it again.")
    return list(done.values())


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Set a graph's nodes. `nodes` may include its present ones, so those are removed last."""
    outdated = len(graph.node)
    graph.node.extend(nodes)
    del graph.node[:outdated]


def node_name(node: NodeProto) -> str:
    """A node's name, or else that of its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def describe_node(node: NodeProto) -> str:
    return f"node {node_name(node)!r} ({operator_name(node)})"


def operator_name(node: NodeProto) -> str:
    return qualified_name(node.domain, node.op_type)
