"""Finding tables of positions: constants of which a node reads more for a longer input.

Every load searches a `skeleton.Scope` for them, and the analyses search a `Graph`. A load must not
import `ortkit.ops`, so the operators are named here, and a test compares them with its records.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from ortkit.model.graph import Graph
    from ortkit.model.skeleton import Scope

LOOKUPS = {"Gather", "GatherElements", "GatherBlockQuantized"}
EMBEDDINGS = {"EmbedLayerNormalization", "QEmbedLayerNormalization"}
PERMUTATIONS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
_KEEP_EVERY_POSITION = PERMUTATIONS | {"Expand", "Tile", "Cast", "Add", "Sub", "Mul"}
_KEEP_SOME_POSITIONS = {"Slice", "Split", "Gather", "Pad", "CastLike", "Abs", "BodyInput"}
_INT32, _INT64 = 6, 7
_LONGEST_CHAIN = 100  # a damaged graph may have a cycle


class Table(NamedTuple):
    node: Any
    """The node that reads it."""
    rows: int
    """How many positions it has."""
    counter: str = ""
    """The value that says how many positions the node asks for, if the graph shows that."""
    axis: int = 0
    """The axis of `counter` whose size is that number or, with `is_item`, the item that is."""
    is_item: bool = False
    is_fatal: bool = False
    """Whether the node fails when it asks for too many."""
    skipped: int = 0
    """How many positions come before the first that the node asks for."""
    is_fed: bool = False
    """Whether the caller feeds the positions, as with `position_ids`."""


def tables_of(graph: Graph | Scope, node: Any) -> Iterator[Table]:
    op_type, inputs = node.op_type, dict(enumerate(node.input))
    if op_type == "Slice" and 2 in inputs and graph.integers(inputs[2]) is None:
        shape = graph.constant_shape(inputs[0]) or ()
        for index, axis in enumerate((graph.integers(inputs[3]) or ()) if inputs.get(3) else (0,)):
            if -len(shape) <= axis < len(shape):
                yield Table(node, shape[axis], inputs[2], index, is_item=True)
    elif op_type in EMBEDDINGS and (shape := graph.constant_shape(inputs.get(3, "")) or ()):
        has_positions = op_type == "EmbedLayerNormalization" and inputs.get(8)
        yield Table(node, shape[0], "" if has_positions else inputs[0], 1, is_fatal=True)
    elif op_type in LOOKUPS and (shape := graph.constant_shape(inputs[0]) or ()):
        name = "gather_axis" if op_type == "GatherBlockQuantized" else "axis"
        axis = graph.integer_attribute(node, name)
        if -len(shape) <= axis < len(shape):
            yield from _if_counted(graph, node, shape[axis])


def _if_counted(graph: Graph | Scope, node: Any, rows: int) -> Iterator[Table]:
    """The table of a lookup, if its indices count along a sequence."""
    value, is_exact, is_masked = node.input[1], True, False
    for _ in range(_LONGEST_CHAIN):
        if (step := graph.producer(value)) is None:
            if "pos" in value.lower() and graph.constant_shape(value) is None:
                yield Table(node, rows, is_fed=True)
            return
        if step.op_type == "CumSum":  # of a mask, so it counts from 1
            yield Table(node, rows - 1, value if is_exact else "", -1)
        elif step.op_type == "Range":
            is_exact &= not is_masked and graph.integers(step.input[2]) == (1,)
            count, start = step.input[1] if is_exact else "", only_integer(graph, step.input[0])
            yield Table(node, rows, count, is_item=True, is_fatal=True, skipped=start or 0)
        elif step.op_type in ("Add", "Sub"):
            added = added_constant(graph, step, 0)
            rows, is_exact = rows - (added or 0), is_exact and added is not None
        elif step.op_type == "Cast":
            is_exact &= graph.integer_attribute(step, "to") in (_INT32, _INT64)
        if step.op_type in _KEEP_SOME_POSITIONS:
            is_exact = False
        elif step.op_type not in _KEEP_EVERY_POSITION:
            return
        value, is_masked = step.input[0], is_masked or step.op_type == "Mul"


def added_constant(graph: Graph | Scope, node: Any, slot: int) -> int | None:
    """The constant that `node` adds to its input at `slot`, if that is what it does."""
    if node.op_type == "Add":
        return only_integer(graph, node.input[1 - slot])
    if node.op_type == "Sub" and slot == 0 and (amount := only_integer(graph, node.input[1])):
        return -amount
    return None


def only_integer(graph: Graph | Scope, value: str) -> int | None:
    """The item of a constant that holds just one whole number."""
    values = graph.integers(value)
    return values[0] if values and len(values) == 1 else None
