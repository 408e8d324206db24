"""What every load asks of a graph, without importing onnx: whether it needs a closer look."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

from ortkit.model.positions import tables_of
from ortkit.model.skeleton import Node, read_nodes
from ortkit.model.source import ModelSource
from ortkit.runtime.fatal import Call, Checks, Empty, Hazard, Items, Outside


class Survey(NamedTuple):
    at_risk: bool = False
    """Whether a node has a hazard that its constants do not rule out, or may need a name."""
    fewest_positions: float = math.inf
    """The length of the shortest table that the model reads more of for a longer input."""


def survey(source: ModelSource, checks: Checks) -> Survey:
    """An .ort file shows nothing. Nor does a damaged one, which loading it will explain."""
    if source.is_ort_format:
        return Survey()
    op_types = checks.op_types()
    with suppress(ValueError, LookupError, TypeError):
        nodes = read_nodes(source.skimmed())
        tables = (table for node in nodes for table in tables_of(node.scope, node))
        return Survey(
            any(node.op_type in op_types and _may_be_at_risk(node, checks) for node in nodes)
            or any(node.op_type in checks.named for node in nodes),
            min((table.rows for table in tables), default=math.inf),
        )
    return Survey()


def _may_be_at_risk(node: Node, checks: Checks) -> bool:
    # Ahead of an SDK, a constant index may need a guard too: in a body, or if it is a long list.
    if checks.compiled and (node.scope.outer or node.scope.integers(node.operand(1)) is None):
        return True
    divisor = node.scope.producer(node.operand(1)) if node.op_type == "Div" else None
    if divisor and divisor.op_type == "Sqrt":  # so a float, as in most norms, and quick to tell
        return False
    # The operands of a division have one dtype, and the divisor's is the quicker to find.
    typed = node.input[::-1] if node.op_type in ("Div", "Mod") else node.input[:1]
    call = Call(node.domain, node.attributes, next(filter(None, map(node.scope.dtype, typed)), ""))
    return not all(_is_ruled_out(node, each) for each in checks.hazards(node.op_type, call))


def _is_ruled_out(node: Node, hazard: Hazard) -> bool:
    """By constants alone."""

    def items(slot: int) -> tuple[int, ...] | None:
        constant = node.scope.constant(node.operand(slot))
        return constant.integers if constant else None if node.operand(slot) else ()

    if isinstance(hazard, Items):
        return any(value not in _or(items(slot), value) for slot, value in hazard.values.items())
    if not (value := node.operand(hazard.slot)):
        return True
    if isinstance(hazard, Empty):
        return 0 not in _or(node.scope.constant_shape(value), 0)
    if isinstance(hazard, Outside):
        return all(item in hazard.valid for item in _or(items(hazard.slot), hazard.valid.stop))
    return node.scope.constant(value) is not None


def _or(known: tuple[int, ...] | None, worst: int) -> tuple[int, ...]:
    return (worst,) if known is None else known
