"""What a graph is made of."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator

from onnx import GraphProto, TensorProto

from ortkit import ops
from ortkit.memory.dtypes import BY_CODE, STRING
from ortkit.model import flow
from ortkit.model.graph import Graph
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.tools.inspect.contract import Parameters


def count_operators(graph: GraphProto) -> dict[str, int]:
    """The most frequent first."""
    counts = Counter(flow.operator_name(node) for node in flow.all_nodes(graph.node))
    return dict(sorted(counts.items(), key=lambda item: (-item[1], item[0])))


def count_parameters(graph: GraphProto) -> Parameters:
    weights = list(_weights(graph))
    return Parameters(sum(math.prod(t.dims) for t in weights), sum(map(_nbytes, weights)))


def random_values(graph: Graph, shaped_by_values: Collection[str]) -> set[str]:
    """The values that depend on random numbers."""
    drawn = (
        name for node in graph.nodes if ops.is_random(node, graph.constant) for name in node.output
    )
    return graph.downstream(drawn, resized=shaped_by_values)


def _weights(graph: GraphProto) -> Iterator[TensorProto]:
    """The initializers, and the large constants that some exporters write in their place."""
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)
    for node in graph.node:
        yield from (a.t for a in node.attribute if math.prod(a.t.dims) > MOST_VALUES_KEPT)
        for body in flow.bodies(node):
            yield from _weights(body)


def _nbytes(tensor: TensorProto) -> int:
    element = BY_CODE.get(tensor.data_type, STRING)
    if element is STRING:
        return len(tensor.raw_data) + sum(map(len, tensor.string_data))
    return element.nbytes(tensor.dims)
