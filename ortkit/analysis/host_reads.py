"""Whether a captured graph would freeze something that changes from run to run.

A replay repeats the device's kernels and none of the host's work. So whatever the host read from an
input while capturing, such as a Slice's bounds or a random seed, stays as it was then.
"""

from ortkit import ops
from ortkit.model.flow import RANDOM_OPERATORS, describe_node
from ortkit.model.graph import Graph
from ortkit.model.guards import refusal_in


def why_not_replayable(graph: Graph) -> str | None:
    """A reason that names the input and the node, or None if the graph shows none."""
    for node in graph.nodes:
        if node.op_type in RANDOM_OPERATORS:
            return f"{describe_node(node)} would give the same random values in every replay"
    fed = graph.downstream(graph.inputs)
    for node in graph.nodes:
        op = ops.of(node)
        read = [
            name
            for slot, name in enumerate(node.input)
            if slot in op.sized_by or slot in op.on_host
        ]
        for value in fed.intersection(read):
            if refusal := refusal_in(node.name):
                return f"a replay would skip the check that says: {refusal.rstrip('.')}"
            source = next(name for name in graph.inputs if value in graph.downstream([name]))
            return (
                f"{describe_node(node)} reads values from input {source!r} on the host, "
                "and a replay would keep the first ones"
            )
    return None
