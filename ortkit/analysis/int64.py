"""Whether a model's results depend on the high 32 bits of an int64, which some devices drop."""

from collections.abc import Iterator

from onnx import NodeProto, TensorProto

from ortkit.model import flow
from ortkit.model.graph import Graph, attribute
from ortkit.shapes.rules.dependence import sizing_inputs

# The low bits of their results depend only on the low bits of their inputs.
_KEEP_LOW_BITS = {"Add", "Sub", "Mul", "Neg", "ReduceSum", "CumSum", "Where"}
_KEEP_LOW_BITS |= {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
_KEEP_LOW_BITS |= {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
# A valid index fits in 32 bits.
_INDEX_SLOTS = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "GatherBlockQuantized": 1}
_INDEX_SLOTS |= {"ScatterElements": 1, "ScatterND": 1, "RotaryEmbedding": 1}
_SHORT_INTEGERS = {getattr(TensorProto, f"{u}INT{bits}") for u in ("", "U") for bits in (8, 16, 32)}
_LARGEST_SAFE_FACTOR = 2**15  # of a size or an index, before the product may need a 33rd bit


def why_needs_64_bits(graph: Graph) -> str | None:
    """A reason that names a value and what reads all of its bits, or None if nothing does."""
    pending = [(name, name) for name in _may_be_large(graph)]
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


def _may_be_large(graph: Graph) -> Iterator[str]:
    """The int64 inputs, casts and large constants. Sizes and indices that nodes make are small."""
    top = graph.model.graph
    yield from (v.name for v in top.input if v.type.tensor_type.elem_type == TensorProto.INT64)
    constants = [each.name for each in top.initializer if each.data_type == TensorProto.INT64]
    for node in graph.nodes:
        like = graph.constant(node.input[1]) if node.op_type == "CastLike" else None
        if _cast_type(node) == TensorProto.INT64 or (like is not None and like.dtype == "int64"):
            yield node.output[0]
        elif node.op_type == "Constant" and _holds_int64(node):
            constants.append(node.output[0])
    for name in constants:
        numbers = graph.integers(name)
        if numbers is None or any(abs(number) > _LARGEST_SAFE_FACTOR for number in numbers):
            yield name


def _holds_int64(constant: NodeProto) -> bool:
    return any(
        each.name.startswith("value_int") or each.t.data_type == TensorProto.INT64
        for each in constant.attribute
    )


def _ignores_high_bits(node: NodeProto, slot: int) -> bool:
    return (
        node.op_type in ("Shape", "Size")
        or slot == _INDEX_SLOTS.get(node.op_type)
        # The host reads these. Range's are also its values.
        or (slot in range(len(node.input))[sizing_inputs(node.op_type)] and node.op_type != "Range")
        or _cast_type(node) in _SHORT_INTEGERS
    )


def _cast_type(node: NodeProto) -> int | None:
    return attribute(node, "to") if node.op_type == "Cast" else None
