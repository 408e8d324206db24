"""The limits that a graph's tables set on its inputs: the range of ids, and the longest length.

`usage` gathers evidence. A limit here is either proved by the graph, or confirmed by the way in
which a run failed, so that an input is never blamed for another fault.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto, helper

from ortkit import ops
from ortkit.analysis.usage.values import shift, table_rows, trace_contents
from ortkit.errors import OrtkitError, ShapeError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import Shape
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait
from ortkit.shapes import Edge, Formula, Operators
from ortkit.shapes.graph import infer
from ortkit.shapes.protos import dtype_of
from ortkit.shapes.results import Rejection

_BAD_INDEX = re.compile(r"idx=(-?\d+) must be within the inclusive range \[-?\d+,(\d+)\]")


class _Table(NamedTuple):
    """A constant of which a node takes more positions for a longer input."""

    node: NodeProto
    rows: int
    """How many positions it has."""
    bound: str
    axis: int
    """The axis of `bound` whose size is the most positions that the node asks for."""
    is_number: bool = False
    """True if the count is a value in `bound`, as for Range. False if it is an axis's size."""
    is_fatal: bool = False
    """Whether the node fails when it asks for too many."""


class Limits:
    def __init__(self, graph: Graph, operators: Operators) -> None:
        self._graph = graph
        self._operators = operators
        top = flow.producers(graph.model.graph.node)
        self._always_run = {
            n for node in flow.nodes_behind(graph.outputs, top) for n in node.output
        }
        self._dims: dict[str, tuple[str, int]] = {}
        self._fatal_slices: dict[str, bool] = {}

    @cached_property
    def id_ranges(self) -> dict[str, range]:
        """The inputs of which every item indexes a table in every run, with the valid values."""
        ranges: dict[str, range] = {}
        for _, name, valid in self._id_lookups():
            known = ranges.get(name, valid)
            ranges[name] = range(max(valid.start, known.start), min(valid.stop, known.stop))
        return ranges

    def checked_lookups(self) -> set[str]:
        """The outputs of the lookups that `id_ranges` and `surely_too_long` keep in range."""
        nodes = [node for node, _, _ in self._id_lookups()]
        nodes += [t.node for t, _ in self._tables if t.is_fatal or self._counted_input(t)]
        return {node.output[0] for node in nodes} & self._always_run

    def _id_lookups(self) -> Iterator[tuple[NodeProto, str, range]]:
        for node in self._graph.nodes:
            if (
                ops.has(node, Trait.LOOKS_UP | Trait.EMBEDDING)
                and node.output[0] in self._always_run
            ):
                for slot, indices in enumerate(node.input):
                    name, added = self._source(indices)
                    if self._holds_ids(name) and (rows := table_rows(self._graph, node, slot)):
                        low, high = (
                            (-rows if ops.has(node, Trait.LOOKS_UP) else 0) - added,
                            rows - added,
                        )
                        yield node, name, range(low, high)

    def _holds_ids(self, name: str) -> bool:
        declared = self._graph.inputs.get(name)
        dtype = dtype_of(declared.tensor_type.elem_type) if declared else None
        return dtype is not None and dtype.kind in "iu"

    def refused_id(self, name: str, failure: str) -> tuple[int, range] | None:
        """The index that the runtime refused, if `name` may be what indexes that table."""
        found = _BAD_INDEX.search(failure)
        if found and name in self._graph.inputs:
            rows = int(found[2]) + 1
            if trace_contents(self._graph, name).indices == range(rows):
                return int(found[1]), range(-rows, rows)
        return None

    def too_long(self, shapes: Mapping[str, Shape], failure: str) -> str | None:
        """A sentence on the input that has more positions than a table, if that failed the run."""
        for table, formula, sizes in self._exceeded(shapes):
            if self._is_cause(table, formula.evaluate(sizes), shapes, failure):
                return self._describe(table, formula, sizes)
        return None

    def fits(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether inputs of these shapes are within every table, whatever they hold."""
        return not any(self._exceeded(shapes))

    def surely_too_long(
        self, shapes: Mapping[str, Shape], read: Callable[[str], Array | None]
    ) -> str | None:
        """As `too_long`, before the run: only where the graph shows that the run would fail.

        `read` gives an input's items, if it has any.
        """
        for table, formula, sizes in self._exceeded(shapes):
            if table.node.output[0] in self._always_run and (
                table.is_fatal
                or self._most_counted(table, read) > table.rows
                or self._is_fatal_slice(table, formula, sizes, shapes)
            ):
                return self._describe(table, formula, sizes)
        return None

    def _exceeded(
        self, shapes: Mapping[str, Shape]
    ) -> Iterator[tuple[_Table, Formula, dict[str, int]]]:
        tables = self._tables
        sizes = {
            dim: shapes[name][axis]
            for dim, (name, axis) in self._dims.items()
            if axis < len(shapes.get(name, ()))
        }
        for table, formula in tables:
            with suppress(ShapeError):  # a formula can lack a size, or divide by zero
                if formula.evaluate(sizes) > table.rows:
                    yield table, formula, sizes

    def _most_counted(self, table: _Table, read: Callable[[str], Array | None]) -> int:
        """The most tokens in a row, where positions count a mask or the ids other than padding."""
        if not (counted := self._counted_input(table)):
            return 0
        name, padding = counted
        if (array := read(name)) is None:
            return 0
        return int((array if padding is None else array != padding).sum(-1).max())

    def _counted_input(self, table: _Table) -> tuple[str, int | None] | None:
        """The input that is summed along its last axis, and the id for padding if it is no mask."""
        graph, padding = self._graph, None
        if not (counter := graph.producer(table.bound, "CumSum")):
            return None
        value = counter.input[0]
        while step := graph.producer(value, "Cast"):
            value = step.input[0]
        if (step := graph.producer(value, "Not")) and (
            test := graph.producer(step.input[0], "Equal")
        ):
            value, ids = test.input[0], graph.integers(test.input[1]) or ()
            if len(ids) != 1:
                return None
            padding = ids[0]
        if value not in graph.inputs:
            return None
        last = len(graph.inputs[value].tensor_type.shape.dim) - 1
        return (value, padding) if graph.integers(counter.input[1]) in ((-1,), (last,)) else None

    def _is_fatal_slice(
        self, table: _Table, needed: Formula, sizes: Mapping[str, int], shapes: Mapping[str, Shape]
    ) -> bool:
        """A Slice gives what there is. Whether a later node then finds two lengths unequal."""
        result = table.node.output[0]
        if table.node.op_type == "Slice" and result not in self._fatal_slices:
            dim, fitting, _ = self._longest_fitting(table, needed, sizes)
            shorter = {
                name: tuple(fitting if size == sizes[dim] else size for size in shape)
                for name, shape in shapes.items()
            }
            # Shapes that are refused even when cut to fit have another fault, and prove nothing.
            if fitting and not self._rejecting(result, shorter):
                rejecting = self._rejecting(result, shapes)
                self._fatal_slices[result] = not rejecting.isdisjoint(self._always_run)
        return self._fatal_slices.get(result, False)

    def _rejecting(self, value: str, shapes: Mapping[str, Shape]) -> set[str]:
        """The outputs of the nodes after `value` that cannot run on inputs of these shapes."""
        graph = self._graph
        try:
            inferred = infer(graph.model, self._operators, shapes, strict=False, fixed_weights=True)
        except OrtkitError:
            return set()
        refusing = {stop.node for stop in inferred.stops if isinstance(stop, Rejection)}
        later = graph.downstream([value], resized=[value])
        return {
            n for n in later if (node := graph.producer(n)) and flow.node_name(node) in refusing
        }

    def _source(self, value: str) -> tuple[str, int]:
        """The earliest value of which `value` holds every item, and the constant added since."""
        added = 0
        while node := self._graph.producer(value):
            is_integer = attribute(node, "to") in (TensorProto.INT32, TensorProto.INT64)
            if ops.has(node, Trait.PERMUTES) or (node.op_type == "Cast" and is_integer):
                value = node.input[0]
            elif (
                node.op_type in ("Add", "Sub") and (step := shift(self._graph, node, 0)) is not None
            ):
                value, added = node.input[0], added + step
            else:
                break
        return value, added

    @cached_property
    def _tables(self) -> list[tuple[_Table, Formula]]:
        """Each table with how many positions are asked of it, the smallest table first."""
        model = onnx.ModelProto()
        model.CopyFrom(self._graph.model)
        bodies = [body for node in flow.all_nodes(model.graph.node) for body in flow.bodies(node)]
        found = []
        for graph in (model.graph, *bodies):
            for table in [table for node in graph.node for table in self._tables_of(node)]:
                shaped = table.bound
                if table.is_number:  # inference reports only shapes, so make a shape of it
                    shaped = f"{table.node.output[0]} (bound {table.axis})"
                    graph.node.extend(_as_shape(table.bound, shaped))
                found.append((table, shaped))
        if not found:
            return []
        inputs = {}
        for name, declared in self._graph.inputs.items():
            if declared.tensor_type.HasField("shape"):
                inputs[name] = [f"{name}[{i}]" for i in range(len(declared.tensor_type.shape.dim))]
                self._dims |= {dim: (name, axis) for axis, dim in enumerate(inputs[name])}
        try:
            shapes = infer(model, self._operators, inputs, strict=False, fixed_weights=True)
        except OrtkitError:
            return []
        return [
            (table, needed)
            for table, shaped in sorted(found, key=lambda each: each[0].rows)
            for needed in (shapes.get(shaped, Edge()).shape or ())[table.axis :][:1]
            if isinstance(needed, Formula)
        ]

    def _tables_of(self, node: NodeProto) -> Iterator[_Table]:
        graph = self._graph
        if node.op_type == "Slice" and (shape := graph.constant_shape(node.input[0])):
            ends, axes = operand(node, 2), operand(node, 3)
            if ends and graph.constant(ends) is None:
                for index, axis in enumerate((graph.integers(axes) or ()) if axes else (0,)):
                    yield _Table(node, shape[axis], ends, index, is_number=True)
        elif ops.has(node, Trait.EMBEDDING):
            has_positions = node.op_type == "EmbedLayerNormalization" and operand(node, 8)
            if not has_positions and (shape := graph.constant_shape(operand(node, 3))):
                yield _Table(node, shape[0], node.input[0], 1, is_fatal=True)
        elif ops.has(node, Trait.LOOKS_UP) and (rows := table_rows(graph, node, 1)):
            yield from self._counted_table(node, rows)

    def _counted_table(self, node: NodeProto, rows: int) -> Iterator[_Table]:
        """The table of a Gather, if its indices count along a sequence."""
        graph, is_masked = self._graph, False
        value, added = self._source(node.input[1])
        while step := graph.producer(value, "Expand", "Tile", "Mul"):
            value, more = self._source(step.input[0])
            added, is_masked = added + more, is_masked or step.op_type == "Mul"
        counter = graph.producer(value, "Range")
        if counter and not is_masked and graph.integers(counter.input[2]) == (1,):
            yield _Table(node, rows - added, counter.input[1], 0, is_number=True, is_fatal=True)
        elif graph.producer(value, "CumSum"):  # of a mask, so it counts from 1
            yield _Table(node, rows - added - 1, value, -1)

    def _is_cause(
        self, table: _Table, needed: int, shapes: Mapping[str, Shape], failure: str
    ) -> bool:
        result = table.node.output[0]
        if (table.is_fatal and result in self._always_run) or self._fatal_slices.get(result):
            return True
        # A Slice gives what there is, and a later node finds the two lengths unequal. The runtime
        # also turns a Gather of a range into a Slice.
        if {str(table.rows), str(needed)} <= set(re.findall(r"(?<![\w.:/])\d+\b", failure)):
            return True
        if ops.has(table.node, Trait.EMBEDDING):
            return table.node.op_type in failure
        if ops.has(table.node, Trait.LOOKS_UP):
            found = _BAD_INDEX.search(failure)
            return found is not None and int(found[2]) + 1 == table_rows(self._graph, table.node, 1)
        return bool(self._rejecting(result, shapes))

    def _longest_fitting(
        self, table: _Table, needed: Formula, sizes: Mapping[str, int]
    ) -> tuple[str, int, list[str]]:
        """The dim to cut, the most that it may be, and the dims that share the table with it."""

        def changes(dim: str, step: int) -> bool:
            return needed.evaluate({**sizes, dim: sizes[dim] + step}) != needed.evaluate(sizes)

        # Of a cache and the new tokens, which exports list first, it is the tokens that are cut.
        dim, *rest = (d for d in self._dims if d in needed.names and sizes[d] and changes(d, 1))
        others = [each for each in rest if changes(each, -1)]
        tied = {dim, *rest}.difference(others)  # as ids and their mask are
        fitting = bisect(
            range(1, sizes[dim]),
            table.rows,
            key=lambda size: needed.evaluate({**sizes, **dict.fromkeys(tied, int(size))}),
        )
        return dim, fitting, others

    def _describe(self, table: _Table, needed: Formula, sizes: Mapping[str, int]) -> str:
        dim, fitting, others = self._longest_fitting(table, needed, sizes)
        name, axis = self._dims[dim]
        limit = f"the model takes at most {fitting}"
        if others:
            beside = " and ".join(f"the {sizes[d]} of input {self._dims[d][0]!r}" for d in others)
            limit = f"beside {beside} {limit}, as it has {table.rows} positions"
        return (
            f"Input {name!r} has length {sizes[dim]} on axis {axis}, and {limit}. "
            "Truncate it, or split it."
        )


def _as_shape(value: str, result: str) -> list[NodeProto]:
    """Nodes whose `result` has the items of `value` as its shape."""
    flat, wide, any_length = (f"{result} {step}" for step in ("flat", "wide", "length"))
    minus_one = helper.make_tensor("", TensorProto.INT64, [1], [-1])
    return [
        helper.make_node("Constant", [], [any_length], value=minus_one),
        helper.make_node("Reshape", [value, any_length], [flat]),
        helper.make_node("Cast", [flat], [wide], to=TensorProto.INT64),
        helper.make_node("ConstantOfShape", [wide], [result]),
    ]
