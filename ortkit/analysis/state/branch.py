"""A merged decoder: one model for the first step and the later ones, with a flag to choose."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from onnx import ModelProto
from onnx.helper import make_node

from ortkit.analysis import tracing
from ortkit.memory.spec import TensorSpec
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute


class Flag(NamedTuple):
    """An input that chooses between a branch that reads the state and one that does not."""

    name: str
    with_state: bool
    """The value that takes the branch which reads the state."""


def find_flag(graph: Graph, state: Collection[str], fed: Mapping[str, TensorSpec]) -> Flag | None:
    """The flag, if every node that reads the state lies in the branch that it chooses."""
    readers = [n for n in graph.model.graph.node if not set(flow.reads(n)).isdisjoint(state)]
    flags = set()
    for node in readers:
        sources = tracing.origins(graph, node.input[0]) if node.op_type == "If" else []
        if len(sources) != 1 or sources[0].value not in fed:
            return None
        for value, branch in ((True, "then_branch"), (False, "else_branch")):
            body = attribute(node, branch)
            if any(not set(flow.reads(inner)).isdisjoint(state) for inner in body.node):
                flags.add(Flag(sources[0].value, value))
    return flags.pop() if len(flags) == 1 else None


def with_state_read(graph: Graph, flag: Flag) -> Graph:
    """The graph of the later steps: each If on the flag is replaced by the branch they take."""
    model = ModelProto()
    model.CopyFrom(graph.model)
    nodes = []
    for node in model.graph.node:
        if node.op_type == "If" and tracing.origins(graph, node.input[0])[0].value == flag.name:
            taken = attribute(node, "then_branch" if flag.with_state else "else_branch")
            model.graph.initializer.extend(taken.initializer)
            results = zip(taken.output, node.output, strict=False)
            nodes += [*taken.node, *(make_node("Identity", [a.name], [b]) for a, b in results)]
        else:
            nodes.append(node)
    flow.replace_nodes(model.graph, nodes)
    return Graph(model)


def is_left_alone(graph: Graph, output: str, name: str) -> bool:
    """Whether the output is the input `name` itself, or an empty stand-in for it."""

    def is_empty(value: str) -> bool:
        shape = graph.constant_shape(value)
        return shape is not None and not math.prod(shape)

    found = tracing.origins(graph, output, {"Identity"})
    return all(each.value == name or is_empty(each.value) for each in found)
