"""Recognising a guard: nodes that pass a value on, or else fail the run and say why.

`ortkit.rewrite.guards` writes them. They are known by their names, which the runtime also prints.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ortkit.runtime.fatal import GUARD_MARK

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

GOT_EMPTY = " got an empty value, "
_PASSES = f"[{GUARD_MARK} passes "
_REFUSAL = re.compile(rf"Refused: (.*?) \[{GUARD_MARK} of ", re.DOTALL)


def failing_name(message: str, result: str) -> str:
    """The name of the node that fails. `result` keeps it unique."""
    return f"Refused: {message} [{GUARD_MARK} of {result}]"


def passing_name(result: str) -> str:
    """The name of the node whose output is its first input, in every run that does not fail."""
    return f"{_PASSES}{result}]"


def empty_message(node: str, value: str) -> str:
    return (
        f"The model's {node}{GOT_EMPTY}{value!r}, and ONNX Runtime would crash on it. Skip the "
        "call when there is nothing to process."
    )


def passes_through(node: NodeProto) -> bool:
    return node.op_type in ("Expand", "Reshape", "Mul") and _PASSES in str(node.name)


def refusal_in(failure: str) -> str | None:
    """A guard's message, if a guard is what the runtime's message says has failed."""
    found = _REFUSAL.search(failure)
    return found[1] if found else None


def remove_guards(graph: GraphProto) -> None:
    """Leave what the graph computes in the runs that its guards let through."""
    from ortkit.model import flow  # imports onnx

    for node in graph.node:
        for body in flow.bodies(node):
            remove_guards(body)
    if not (guards := [node for node in graph.node if passes_through(node)]):
        return
    outputs, original = [value.name for value in graph.output], {}
    for guard in guards:
        original[guard.output[0]] = guard.input[0]
        guard.op_type = "Identity"
        del guard.input[1:], guard.attribute[:]
    for node in flow.all_nodes(graph.node):
        for slot in range(len(node.input)):
            while node.input[slot] in original:
                node.input[slot] = original[node.input[slot]]
    flow.replace_nodes(graph, flow.nodes_behind(outputs, flow.producers(graph.node)))
