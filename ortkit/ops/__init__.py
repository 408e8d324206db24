"""One record for each operator, which shape inference and every analysis read.

A plain session never imports this package. That is why the operands that kill a kernel, which
every load looks for, are listed in `ortkit.runtime.fatal`.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import NodeProto

from ortkit.memory.dtypes import Array
from ortkit.model.flow import RANDOM_OPERATORS
from ortkit.model.graph import operand
from ortkit.model.names import qualified_name
from ortkit.ops import attention, elementwise, layers, movement, reductions
from ortkit.ops.record import Op, Trait, ValueUse

__all__ = ["OPS", "RECORDS", "Op", "Trait", "ValueUse", "has", "is_random", "names", "of"]

RECORDS = [*attention.OPS, *elementwise.OPS, *layers.OPS, *movement.OPS, *reductions.OPS]
OPS = {qualified_name(op.domain, name): op for op in RECORDS for name in op.names.split()}
_UNKNOWN = Op()


def of(node: NodeProto) -> Op:
    """The record of a node's operator. It is empty for one that ortkit does not know."""
    return OPS.get(qualified_name(node.domain, node.op_type), _UNKNOWN)


def has(node: NodeProto, traits: Trait) -> bool:
    """Whether a node's operator has any of these traits."""
    return of(node).has(traits)


def names(traits: Trait) -> frozenset[str]:
    """The operators that have any of these traits, as `flow.operator_name` spells them."""
    return frozenset(name for name, op in OPS.items() if op.has(traits))


def is_random(node: NodeProto, constant: Callable[[str], Array | None]) -> bool:
    """Whether a node may draw random numbers. `constant` gives a value's items, if known."""
    if node.op_type == "Dropout" and (training := operand(node, 2)):
        flag = constant(training)
        return flag is None or bool(flag.any())
    return node.op_type in RANDOM_OPERATORS
