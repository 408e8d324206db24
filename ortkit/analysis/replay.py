"""Whether a captured graph would give other results than a plain run.

A replay repeats the device's kernels and none of the host's work. So whatever the host read from an
input while capturing, such as a Slice's bounds or a random seed, stays as it was then. Some devices
also drop the high 32 bits of each int64 when they capture.
"""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit.errors import ModelError, ShapeError
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute
from ortkit.model.guards import refusal_in
from ortkit.ops import Trait, ValueUse
from ortkit.shapes import Operators
from ortkit.shapes.graph import infer

# The low bits of their results depend only on the low bits of their inputs.
_KEEP_LOW_BITS = {"Add", "Sub", "Mul", "Neg", "ReduceSum", "CumSum", "Where"}
_KEEP_LOW_BITS |= ops.names(Trait.MOVES) | {"Concat"}
_SHORT_INTEGERS = {getattr(TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32)}
_GROW = ("Mul", "MatMul", "Pow", "ReduceProd", "ReduceSum", "CumSum")
_LARGEST_SMALL = 2**15  # so that its product with a size still fits


def why_not_replayable(graph: Graph) -> str | None:
    """A reason that names the input and the node, or None if the graph shows none."""
    for node in graph.nodes:
        if node.op_type in flow.RANDOM_OPERATORS:
            return f"{flow.describe_node(node)} would give the same random values in every replay"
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
                f"{flow.describe_node(node)} reads values from input {source!r} on the host, "
                "and a replay would keep the first ones"
            )
    return None


def why_needs_64_bits(graph: Graph, operators: Operators) -> str | None:
    """A reason that names a value and what reads all of its bits, or None if nothing does."""
    try:
        pending = [(name, name) for name in _may_be_large(graph, operators)]
    except (ModelError, ShapeError) as error:
        return f"the types of its values are not known ({error})"
    seen = set()
    while pending:
        value, source = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        if value in graph.outputs and value in graph.made_by:
            return f"output {value!r} may need all 64 bits"
        for node, slot in graph.readers(value):
            if _ignores_high_bits(node, slot):
                continue
            if node.op_type not in _KEEP_LOW_BITS and _cast_type(node) != TensorProto.INT64:
                return f"{flow.describe_node(node)} may need all 64 bits of {source!r}"
            pending += [(name, source) for name in node.output]
    return None


def _may_be_large(graph: Graph, operators: Operators) -> Iterator[str]:
    """The int64 inputs, casts, products and large constants. Sizes and indices are small."""
    shapes = infer(graph.model, operators, strict=False)
    fed = graph.downstream(graph.inputs)
    for name, edge in shapes.items():
        node = graph.producer(name)
        if edge.dtype != "int64":
            is_large = node is not None and _cast_type(node) == TensorProto.INT64
        elif node is None or node.op_type == "Constant":
            numbers = graph.integers(name)
            is_large = numbers is None or any(abs(each) > _LARGEST_SMALL for each in numbers)
        else:
            is_large = node.op_type.startswith("Cast") or (node.op_type in _GROW and name in fed)
        if is_large:
            yield name


def _ignores_high_bits(node: NodeProto, slot: int) -> bool:
    op = ops.of(node)
    return (
        op.has(Trait.READS_SHAPE)
        or op.uses.get(slot) in (ValueUse.INDEX, ValueUse.POSITION)  # a valid one fits in 32 bits
        # The host reads these. Range's are also its values.
        or (slot in op.sized_by and node.op_type != "Range")
        or _cast_type(node) in _SHORT_INTEGERS
    )


def _cast_type(node: NodeProto) -> int | None:
    return attribute(node, "to") if node.op_type == "Cast" else None
