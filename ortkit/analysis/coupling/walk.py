"""Carrying facts from a graph's inputs to its outputs. What has no rule is not proved."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TensorProto

from ortkit import ops
from ortkit.analysis.coupling.conditions import UnprovenError
from ortkit.analysis.coupling.counters import Counters, read_own_rows
from ortkit.analysis.coupling.facts import OWN, Fact, Outcome, Step, blame, paddings, regions
from ortkit.analysis.coupling.intervals import NAN, capped, either, interval_of
from ortkit.analysis.coupling.magnitudes import Magnitudes
from ortkit.analysis.coupling.rules import find_rule
from ortkit.analysis.coupling.sizes import MIXES_ROWS, NOT_FOLLOWED, Sizes
from ortkit.errors import ShapeError
from ortkit.memory.dtypes import Array
from ortkit.model import flow
from ortkit.model.graph import attribute
from ortkit.ops import Trait
from ortkit.shapes.protos import Attributes
from ortkit.shapes.value import Value

Findings = MutableMapping[str, Fact | str]
"""For each value, its fact or the reason why merging may change it."""

_WHOLE_NUMBERS = (TensorProto.INT32, TensorProto.INT64)
# Rules take a node to be well formed, as those of shape inference do.
_MALFORMED = (ShapeError, ArithmeticError, LookupError, TypeError, ValueError)


class Coupling(str):
    """A reason why rows do affect each other. A plain string says only that the proof gave up."""


@dataclass
class Walk:
    values: Mapping[str, Value]
    opset: int
    dims: Sizes
    magnitudes: Magnitudes | None

    def __post_init__(self) -> None:
        self._counters = Counters(self._simplified)

    def run(self, graph: GraphProto, found: Findings) -> list[Fact | str]:
        """The findings for a graph's outputs, given those for its inputs."""
        for name in flow.weight_names(graph):
            found[name] = self._unchanged(name)
        for node in flow.in_order(graph.node):
            found.update(zip(node.output, self._visit(node, found), strict=False))
            if self.magnitudes:
                self._bound(node, found, self.magnitudes)
        return [found.get(value.name, "an output has no source") for value in graph.output]

    def _visit(self, node: NodeProto, found: Findings) -> Sequence[Fact | str]:
        with suppress(UnprovenError, *_MALFORMED):
            if isinstance(fact := self._by_counters(node, found), Fact):
                return [fact]
        names = filter(None, node.input) if node.op_type == "If" else flow.reads(node)
        read = [found.get(name) or blame(node, "reads a value with no source") for name in names]
        if reason := next((each for each in read if isinstance(each, str)), None):
            return [reason] * len(node.output)
        is_merged = any(isinstance(each, Fact) and (each.axes or each.is_size) for each in read)
        has_rows = any(isinstance(each, Fact) and each.axes for each in read)
        if has_rows and (reason := ops.of(node).couples_rows):
            return [Coupling(blame(node, reason))] * len(node.output)
        outcomes: Sequence[Outcome]
        try:
            if node.op_type == "If" and not is_merged:
                return self._branches(node, found)
            outcomes = self._prove(node, found, is_merged)
        except UnprovenError as error:
            outcomes = [error] * len(node.output)
        except _MALFORMED:
            outcomes = [UnprovenError(NOT_FOLLOWED)] * len(node.output)
        return [each if isinstance(each, Fact) else blame(node, each) for each in outcomes]

    def _bound(self, node: NodeProto, found: Findings, magnitudes: Magnitudes) -> None:
        """Narrow the intervals of a node's first output to what the weights allow."""
        for name in node.input:
            if isinstance(fact := found.get(name), Fact) and not fact.axes:
                magnitudes.sizes[name] = fact.at(OWN).size
        if node.output and isinstance(fact := found.get(node.output[0]), Fact) and fact.axes:
            limit = magnitudes.largest(node)
            intervals = {where: capped(fact.at(where), limit) for where in regions(fact.axes)}
            found[node.output[0]] = Fact(fact.axes, intervals) if limit < math.inf else fact

    def _by_counters(self, node: NodeProto, found: Findings) -> Outcome | None:
        """Indices that merging changes can still pick each row's own values."""
        self._counters.follow(node)
        if node.op_type == "Shape" and node.input[0] in self._counters.known:
            return next(iter(self._sizes(node) or ()), None)
        if node.op_type not in ("Gather", "GatherND") or node.domain:
            return None
        data, indices = node.input
        counters = self._counters.known.get(indices)
        if not (counters and isinstance(found[data], Fact) and isinstance(found[indices], str)):
            return None
        step = self._step(node, ChainMap({indices: Fact()}, found))
        return self._checked(node.output[0], read_own_rows(step, counters))

    def _prove(self, node: NodeProto, found: Findings, is_merged: bool) -> Sequence[Outcome]:
        if any(ops.is_random(each, self._constant) for each in flow.all_nodes([node])):
            raise UnprovenError("draws random numbers, so merged results cannot be checked")
        if not is_merged:
            return self._without_merged_inputs(node, found)
        step = self._step(node, found)
        op, rule = step.op, find_rule(step.op)
        has_data = any(fact.axes for fact in step.facts) and not op.has(Trait.READS_SHAPE)
        if not has_data and (sizes := self._sizes(node)):
            return sizes
        for slot, fact in enumerate(step.facts):
            if fact.is_size and slot not in op.batch_sizes:
                dims = self.dims.describe(*step.items(slot).flat)
                raise UnprovenError(f"depends on the size of {dims}")
            if fact.axes and rule and slot not in op.batched:
                raise step.refusal(next(iter(fact.axes.values())))
        if rule is None:
            raise UnprovenError("is not known to keep requests apart")
        # A dim that inference lost might follow one of these sizes.
        if any(f.is_size for f in step.facts) and not all(v.is_exact for v in step.results):
            raise UnprovenError(NOT_FOLLOWED)
        proved = rule(step)
        outcomes = [proved] * len(node.output) if isinstance(proved, Fact) else list(proved)
        outcomes += [UnprovenError(NOT_FOLLOWED)] * (len(node.output) - len(outcomes))
        if any(interval.has_nan for fact in step.facts for interval in fact.intervals.values()):
            outcomes = list(map(_with_nan_padding, outcomes))
        return [self._checked(*each) for each in zip(node.output, outcomes, strict=False)]

    def _without_merged_inputs(self, node: NodeProto, found: Findings) -> list[Fact]:
        """Merging cannot change such a node's result, so its rule only bounds the values."""
        rule, is_constant = find_rule(ops.of(node)), self._constant(node.output[0]) is not None
        if rule and self.dims.padded and not is_constant and len(node.output) == 1:
            with suppress(UnprovenError, *_MALFORMED):
                if isinstance(fact := rule(self._step(node, found)), Fact):
                    return [Fact(intervals={OWN: fact.at(OWN)})]
        return [self._unchanged(name) for name in node.output]

    def _sizes(self, node: NodeProto) -> list[Fact] | None:
        """The facts of a node that computes with sizes, if inference has followed it."""
        # An item that is only moved, and is not known, came from a value that does not change.
        only_moves = ops.has(node, Trait.MOVES) and not any(
            self.dims.changes(item)
            for name in node.input[1:]
            for item in self._simplified(name).dims()
        )
        only_moves |= node.op_type == "Concat"
        only_moves |= node.op_type == "Cast" and attribute(node, "to") in _WHOLE_NUMBERS
        facts = []
        for name in node.output:
            if (contents := self._simplified(name).contents) is None:
                return None
            if not only_moves and any(item is None for item in contents.flat):
                return None
            is_size = any(map(self.dims.changes, contents.flat))
            facts.append(Fact(is_size=True) if is_size else self._unchanged(name))
        return facts

    def _checked(self, name: str, outcome: Outcome) -> Outcome:
        """A rule's answer, if the inferred shape changes just where the rule says that it does."""
        value = self._value(name)
        if not isinstance(outcome, Fact) or value.container is not None:
            return outcome
        if sum(axis.rows for axis in outcome.axes.values()) > 1:
            return UnprovenError(MIXES_ROWS)
        shape = [self.dims.simplified(dim) for dim in value.shape or ()]
        changing = {index: dim for index, dim in enumerate(shape) if self.dims.changes(dim)}
        expected = {index: axis.size for index, axis in outcome.axes.items()}
        is_followed = value.shape is not None and changing == expected
        return outcome if is_followed else UnprovenError(NOT_FOLLOWED)

    def _branches(self, node: NodeProto, found: Findings) -> list[Fact | str]:
        """An If whose condition is the same in every run."""
        bodies = [attribute(node, "then_branch"), attribute(node, "else_branch")]
        if (condition := self._constant(node.input[0])) is not None:
            bodies = [bodies[not condition.item()]]
        results = [self.run(body, ChainMap({}, found)) for body in bodies]
        return [self._joined(node, *each) for each in zip(node.output, *results, strict=True)]

    def _joined(self, node: NodeProto, name: str, *cases: Fact | str) -> Fact | str:
        facts = [each for each in cases if isinstance(each, Fact)]
        if len(facts) < len(cases):
            return next(each for each in cases if isinstance(each, str))
        axes = facts[0].axes
        if all(each.axes == axes and not each.is_size for each in facts):
            fact = Fact(axes, {r: either(*(f.at(r) for f in facts)) for r in regions(axes)})
            if not axes or self._checked(name, fact) is fact:
                return fact
        return blame(node, NOT_FOLLOWED)

    def _step(self, node: NodeProto, found: Findings) -> Step:
        facts = [found[name] if name else Fact() for name in node.input]
        return Step(
            inputs=[self._simplified(name) if name else None for name in node.input],
            attributes=Attributes(node),
            output_count=len(node.output),
            opset=self.opset,
            sizes={},
            op=ops.of(node),
            op_type=node.op_type,
            facts=[each for each in facts if isinstance(each, Fact)],
            results=[self._value(name) for name in node.output],
            dims=self.dims,
            node=node,
            magnitudes=self.magnitudes,
        )

    def _constant(self, name: str) -> Array | None:
        return self._value(name).constant

    def _unchanged(self, name: str) -> Fact:
        array = self.magnitudes.weight(name) if self.magnitudes else self._constant(name)
        return Fact(intervals={OWN: interval_of(array)} if self.dims.padded else {})

    def _value(self, name: str) -> Value:
        return self.values.get(name) or Value()

    def _simplified(self, name: str) -> Value:
        return self.dims.simplified_value(self._value(name))


def _with_nan_padding(outcome: Outcome) -> Outcome:
    """A NaN passes through the layers whose rules say nothing of the padding, and no 0 hides it."""
    if not isinstance(outcome, Fact):
        return outcome
    return Fact(outcome.axes, {**dict.fromkeys(paddings(outcome.axes), NAN), **outcome.intervals})
