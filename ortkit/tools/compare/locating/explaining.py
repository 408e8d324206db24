"""What the report says of each suspect, and of where a NaN or an infinity comes from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from onnx import NodeProto

from ortkit import ops
from ortkit.accuracy import metrics
from ortkit.accuracy.tolerance import difference, differing
from ortkit.errors import OrtkitError
from ortkit.measure.distance import distance
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.ops import Trait
from ortkit.report.formats.compare import Cause, NonFinite
from ortkit.tools.compare.locating.pair import Pair
from ortkit.tools.compare.locating.search import Suspect
from ortkit.tools.compare.locating.version import Values, Version, is_tensor

LAYERS = Trait.PRODUCT | Trait.PACKED_PRODUCT | Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION
LAYERS |= Trait.ATTENTION | Trait.RECURRENT
_Kind = Literal["NaN", "infinity"]


def explain(suspect: Suspect, sample: str, number: int, *, is_lowered: bool) -> Iterator[Cause]:
    """A cause for each unit. `number` is that of the group, if it is one."""
    pair, units = suspect.pair, suspect.units
    expected, actual = pair.alone(units)
    gaps = [distance(value, actual[n], pair.setting.rounding) for n, value in expected.items()]
    worst = max(gaps, key=lambda e: (not e.same, e.max_error is None, e.max_error), default=None)
    owner = suspect.owners[-1][0] if suspect.owners else None
    is_divisible = is_lowered or all(pair.can_run([unit]) for unit in units)
    for unit in units:
        in_a, in_b = pair.nodes([unit])
        version, nodes = (pair.a, in_a) if is_lowered else (pair.b, in_b)
        node = _wrong_constant(pair, nodes) or _main(version, nodes)
        merged = (e for e in in_a if e != node and pair.a.fixed.isdisjoint(e.output))
        cause = Cause(
            node=flow.node_name(node),
            op_type=node.op_type,
            kind="wrong",
            sample=sample,
            share=suspect.share,
            max_error=worst.max_error if worst else None,
            note=worst.note if worst else "",
            group=number if len(units) > 1 else None,
            merged=tuple(map(flow.node_name, merged)),
            inside=owner and flow.node_name(owner),
        )
        if is_lowered:
            yield replace(cause, kind="precision")
        elif not is_divisible:
            yield replace(cause, kind="suspect")
        elif worst and worst.same:
            if unit is units[0]:
                magnifier = _magnifier(pair, expected, actual)
            yield replace(cause, kind="rounding", note=magnifier)
        else:
            is_tie = len(units) == 1 and _is_tie(pair, node, unit.reads, expected, actual)
            yield replace(cause, kind="tie") if is_tie else cause


def _main(version: Version, nodes: Sequence[NodeProto]) -> NodeProto:
    """The layer among nodes that one side computes as one. Failing that, not an activation."""
    own = [node for node in nodes if version.fixed.isdisjoint(node.output)] or nodes
    return max(reversed(own), key=lambda node: (ops.has(node, LAYERS), len(node.input) > 1))


def _wrong_constant(pair: Pair, nodes: Sequence[NodeProto]) -> NodeProto | None:
    """The first of these nodes that reads only weights, and whose result differs in B."""
    a, b = pair.a, pair.b
    for node in nodes:
        name = node.output[0]
        if node.input and name in a.fixed & b.fixed and a.made_by.get(name) == b.made_by.get(name):
            with suppress(OrtkitError):  # a provider may refuse a graph that has no inputs
                if differing(a.run([name], {}), b.run([name], {}), pair.setting.rounding):
                    return node
    return None


def _magnifier(pair: Pair, expected: Values, actual: Values) -> str:
    """Which of A's nodes first turns the gap between these values into more than rounding."""
    start = pair.reference(pair.start)
    walks = (pair.a.walk(pair.outputs, start | dict(each)) for each in (expected, actual))
    for (node, first), (_, second) in zip(*walks, strict=True):
        if names := differing(first, second, pair.setting.rounding):
            is_pick = not metrics.is_float(
                metrics.flatten_pair(first[names[0]], first[names[0]])[0]
            )
            how = "which decides a near tie" if is_pick else "which magnifies it"
            return f"the difference reaches {flow.describe_node(node)}, {how}"
    return ""


def _is_tie(
    pair: Pair, node: NodeProto, reads: Collection[str], expected: Values, actual: Values
) -> bool:
    """Whether an ArgMax, an ArgMin or a TopK picked other items, which are as good as A's."""
    if node.op_type not in ("ArgMax", "ArgMin", "TopK") or node.output[-1] not in expected:
        return False
    rounding = pair.setting.rounding
    if differing(expected, actual, rounding) != node.output[-1:]:  # a TopK's scores are wrong
        return False
    scores = pair.a.run(node.input[:1], pair.reference(reads))[node.input[0]]
    axis = attribute(node, "axis", -1 if node.op_type == "TopK" else 0)
    picks = [each[node.output[-1]] for each in (expected, actual)]
    picks = [each if each.ndim == scores.ndim else np.expand_dims(each, axis) for each in picks]
    in_order = np.sort(picks[1], axis)
    is_in_range = ((in_order >= 0) & (in_order < scores.shape[axis])).all()
    if not (is_in_range and np.diff(in_order, axis=axis).all()):  # or an item was picked twice
        return False
    first, second = (np.take_along_axis(scores, each, axis) for each in picks)
    return not difference(first, second, rounding)


def non_finite(value: Any) -> list[_Kind]:
    if not (is_tensor(value) and metrics.is_float(value)):
        return []
    tests: dict[_Kind, Any] = {"NaN": np.isnan, "infinity": np.isinf}
    return [kind for kind, test in tests.items() if test(value).any()]


def origins(side: str, version: Version, outputs: Sequence[str], given: Values) -> list[NonFinite]:
    """Where the outputs' NaN comes from, and then the infinity that led to it, if there is one.

    Each is traced back from an output, because a mask may hold infinities that do no harm.
    """
    kinds = {name: non_finite(value) for name, value in given.items()}
    for _, values in version.walk(outputs, given):
        kinds |= {name: non_finite(value) for name, value in values.items()}

    def holds(name: str, kind: _Kind) -> bool:
        if name not in kinds and name in version.fixed:
            kinds[name] = non_finite(version.float_constant(name))
        return kind in kinds.get(name, ())

    found, names = list[NonFinite](), outputs
    for kind in ("NaN", "infinity"):
        node = None
        while value := next((name for name in names if holds(name, kind)), None):
            if value in given or value not in version.made_by:
                return [*found, NonFinite(side=side, kind=kind, node=value, op_type=None)]
            names = flow.reads(node := version.made_by[value])
        if node:
            for name, feeds in version.body_runs(node, given):
                ports = [each.name for each in attribute(node, name).output]
                if inner := origins(side, version, ports, {**given, **feeds}):
                    return [*found, *inner]
            name = flow.node_name(node)
            found.append(NonFinite(side=side, kind=kind, node=name, op_type=node.op_type))
    return found
