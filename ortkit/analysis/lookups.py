"""The lookups whose indices follow from the inputs' shapes, so that the shapes can be checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from ortkit import ops
from ortkit._util.memo import Memo
from ortkit.analysis.bounds import Bounds, IntegerBounds
from ortkit.errors import RunError, ShapeError
from ortkit.memory.spec import Shape
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.names import dim_label, plain_domain
from ortkit.ops import Trait
from ortkit.runtime.fatal import Call, Checks, Index
from ortkit.shapes import Formula, Operators
from ortkit.shapes.formula import Dim, is_known
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.protos import Attributes, declared_dims
from ortkit.shapes.value import Value


class _Lookup(NamedTuple):
    node: NodeProto
    shape: tuple[Dim, ...]
    """That of its indices."""
    axes: list[tuple[Dim, Dim, Dim]]
    """For each axis that it indexes: the least index, the greatest, and the axis's size."""


class SizedLookups:
    """Covers a lookup of the main graph if its least and greatest index are known exactly.

    Checking those once for each shape of the inputs is far cheaper than a guard, which cuts the
    graph that an SDK runs. Transformers look up their attention mask in this way.
    """

    def __init__(self, graph: Graph, operators: Operators) -> None:
        self._graph, self._operators = graph, operators
        self._passed: Memo[object, bool] = Memo()

    def covers(self, node: NodeProto) -> bool:
        return node.output[0] in self._lookups

    def check(self, inputs: tuple[tuple[str, Shape], ...]) -> None:
        """Raises RunError, as the CPU would, if these shapes take an index beyond its table."""
        if inputs in self._passed:
            return
        sizes = {dim_label(name, i): size for name, shape in inputs for i, size in enumerate(shape)}

        def value_of(dim: Dim) -> int:
            return dim.evaluate(sizes) if isinstance(dim, Formula) else dim

        for node, shape, axes in self._lookups.values():
            with suppress(ShapeError):  # a division by zero, which the run will fail on
                for axis in axes if all(map(value_of, shape)) else ():
                    low, high, size = map(value_of, axis)
                    if low < -size or high >= size:
                        raise RunError(
                            "The model cannot take inputs of these shapes. Its "
                            f"{flow.describe_node(node)} takes index "
                            f"{high if high >= size else low} along an axis of size {size}."
                        )
        self._passed[inputs] = True

    @cached_property
    def _lookups(self) -> dict[str, _Lookup]:
        found = {}
        for node, hazard in self._candidates():
            with suppress(LookupError):  # a malformed node, which the load will report
                indices = node.input[hazard.slot]
                shape, table = self._shape(indices), self._shape(node.input[hazard.table])
                columns = self._columns(indices, shape[-1] if hazard.in_tuples else 1)
                axes = [(*each, table[hazard.axis + i]) for i, each in enumerate(columns)]
                if axes and all(is_known(dim) for dims in (shape, *axes) for dim in dims):
                    found[node.output[0]] = _Lookup(node, shape, axes)
        return found

    def _candidates(self) -> Iterator[tuple[NodeProto, Index]]:
        """Most models have none, and so are spared the inference."""
        graph = self._graph
        fed = graph.downstream(graph.inputs)
        for node in flow.nodes_behind(graph.outputs, flow.producers(graph.model.graph.node)):
            call = Call(plain_domain(node.domain), Attributes(node), "")
            for hazard in Checks(compiled=True).hazards(node.op_type, call):
                if isinstance(hazard, Index):
                    indices, table = operand(node, hazard.slot), operand(node, hazard.table)
                    if indices not in fed and not graph.producer(table, "Shape"):
                        yield node, hazard

    def _columns(self, indices: str, width: Dim) -> list[Bounds]:
        """The least and the greatest in each column of the indices. Empty unless all are exact."""
        if isinstance(width, int) and (items := self._graph.integers(indices)):
            return [(min(items[i::width]), max(items[i::width])) for i in range(width)]
        parts, joined = [indices], self._graph.producer(indices, "Concat")
        last_axis = (-1, len(self._shape(indices)) - 1)
        if width != 1 and joined and attribute(joined, "axis") in last_axis:
            parts = [name for name in joined.input if self._shape(name)[-1] == 1]
        found = [self._exact[name] for name in parts if name in self._exact]
        return found if len(found) == width else []

    @cached_property
    def _exact(self) -> dict[str, Bounds]:
        """The bounds of the values that are certain to hold both of theirs, unless empty."""
        bounds = IntegerBounds(self._values, {})
        # The bounds of a bool are 0 and 1, whatever it holds.
        values = {n: v for n, v in self._values.items() if v.element != TensorProto.BOOL}
        exact = {name for name, value in values.items() if value.item is not None}
        for node in flow.in_order(self._graph.model.graph.node):
            bounds.follow(node)
            with suppress(LookupError):
                if node.output[0] in values and self._stays_exact(node, exact):
                    exact.add(node.output[0])
        return {name: found for name in exact if (found := bounds.of(name))}

    def _stays_exact(self, node: NodeProto, exact: set[str]) -> bool:
        if ops.has(node, Trait.PERMUTES) or node.op_type in ("Cast", "Expand", "Tile"):
            return node.input[0] in exact
        if not exact.issuperset(node.input):
            return False
        if node.op_type in ("Add", "Sub", "Mul"):  # if each item of one meets each of the other
            left, right = (self._shape(name)[::-1] for name in node.input)
            return all(1 in sizes for sizes in zip(left, right, strict=False))
        return node.op_type == "Range" and self._values[node.input[2]].item == 1

    def _shape(self, name: str) -> tuple[Dim, ...]:
        if (shape := self._values[name].shape) is None:
            raise LookupError(name)
        return shape

    @cached_property
    def _values(self) -> Mapping[str, Value]:
        inputs = {
            name: [d if isinstance(d, int) else dim_label(name, i) for i, d in enumerate(dims)]
            for name, declared in self._graph.inputs.items()
            if (dims := declared_dims(declared.tensor_type)) is not None
        }
        return infer_if_possible(self._graph.model, self._operators, inputs)[1]
