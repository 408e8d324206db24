"""The limits that a graph's tables set on its inputs: the range of ids, and the longest length.

`usage` gathers evidence. A limit here is either proved by the graph, or confirmed by the way in
which a run failed, so that an input is never blamed for another fault.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from onnx import GraphProto, NodeProto, TensorProto

from ortkit import ops
from ortkit.analysis.equal_dims import EqualDims
from ortkit.analysis.usage.values import table_rows, trace_contents
from ortkit.errors import ShapeError
from ortkit.memory.dtypes import Array
from ortkit.memory.spec import Shape
from ortkit.model import flow
from ortkit.model.graph import Graph, attribute
from ortkit.model.names import dim_label
from ortkit.model.positions import Table, added_constant, only_integer, tables_of
from ortkit.ops import Trait
from ortkit.shapes import Formula, Operators
from ortkit.shapes.formula import is_known
from ortkit.shapes.graph import infer_if_possible
from ortkit.shapes.protos import dtype_of
from ortkit.shapes.results import Rejection
from ortkit.shapes.value import Value

_BAD_INDEX = re.compile(r"idx=(-?\d+) must be within the inclusive range \[-?\d+,(\d+)\]")
_FEWEST_POSITIONS = 8  # anything shorter is a shape or a list of pads, not a table of positions
_PROBE_LENGTHS = (3, 4, 5)  # shorter than any table of positions


class Limits:
    def __init__(self, graph: Graph, operators: Operators) -> None:
        self._graph = graph
        self._operators = operators
        top = flow.producers(graph.model.graph.node)
        self._always_run = {
            n for node in flow.nodes_behind(graph.outputs, top) for n in node.output
        }
        self._dims = {
            dim_label(name, axis): (name, axis)
            for name, declared in graph.inputs.items()
            for axis in range(len(declared.tensor_type.shape.dim))
        }
        self._fatal_slices: dict[str, bool] = {}

    @cached_property
    def id_ranges(self) -> dict[str, range]:
        """The inputs of which every item indexes a table in every run, with the valid values."""
        return self._id_ranges_in(self._graph.model.graph)

    def checked_lookups(self) -> set[str]:
        """The outputs of the lookups that `id_ranges` and `surely_too_long` keep in range."""
        nodes = [node for node in self._graph.model.graph.node if any(self._id_lookups(node))]
        nodes += [t.node for t, _ in self._tables if t.is_fatal or self._counted_input(t)]
        return {node.output[0] for node in nodes} & self._always_run

    def _id_ranges_in(self, graph: GraphProto) -> dict[str, range]:
        ranges: dict[str, range] = {}
        outputs = (value.name for value in graph.output)
        for node in flow.nodes_behind(outputs, flow.producers(graph.node)):
            for name, valid in self._id_lookups(node):
                known = ranges.get(name, valid)
                ranges[name] = range(max(valid.start, known.start), min(valid.stop, known.stop))
        return ranges

    def _id_lookups(self, node: NodeProto) -> Iterator[tuple[str, range]]:
        """An If counts where both branches look an input up, as a merged decoder's do."""
        is_lookup = ops.has(node, Trait.LOOKS_UP)
        if is_lookup or ops.has(node, Trait.EMBEDDING):
            for slot, indices in enumerate(node.input):
                name, added = self._source(indices)
                if self._holds_ids(name) and (rows := table_rows(self._graph, node, slot)):
                    lowest = -rows if is_lookup else 0
                    yield name, range(lowest - added, rows - added)
        elif flow.operator_name(node) == "If":
            one, other = map(self._id_ranges_in, flow.bodies(node))
            for name in sorted(one.keys() & other.keys()):
                a, b = one[name], other[name]
                yield name, range(min(a.start, b.start), max(a.stop, b.stop))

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
    ) -> Iterator[tuple[Table, Formula, dict[str, int]]]:
        sizes = {
            dim: shapes[name][axis]
            for dim, (name, axis) in self._dims.items()
            if axis < len(shapes.get(name, ()))
        }
        for table, formula in self._tables:
            with suppress(ShapeError):  # a formula can lack a size, or divide by zero
                if formula.evaluate(sizes) > table.rows:
                    yield table, formula, sizes

    def _most_counted(self, table: Table, read: Callable[[str], Array | None]) -> int:
        """The most tokens in a row, where positions count a mask or the ids other than padding."""
        if not (counted := self._counted_input(table)):
            return 0
        name, padding = counted
        if (array := read(name)) is None:
            return 0
        return int((array if padding is None else array != padding).sum(-1).max())

    def _counted_input(self, table: Table) -> tuple[str, int | None] | None:
        """The input that is summed along its last axis, and the id for padding if it is no mask."""
        graph, padding = self._graph, None
        if not (counter := graph.producer(table.counter, "CumSum")):
            return None
        value = counter.input[0]
        while step := graph.producer(value, "Cast"):
            value = step.input[0]
        if (step := graph.producer(value, "Not")) and (
            test := graph.producer(step.input[0], "Equal")
        ):
            value, padding = test.input[0], only_integer(graph, test.input[1])
            if padding is None:
                return None
        if value not in graph.inputs:
            return None
        last = len(graph.inputs[value].tensor_type.shape.dim) - 1
        return (value, padding) if graph.integers(counter.input[1]) in ((-1,), (last,)) else None

    def _is_fatal_slice(
        self, table: Table, needed: Formula, sizes: Mapping[str, int], shapes: Mapping[str, Shape]
    ) -> bool:
        """A Slice past the end only comes out short. Whether a later node then fails on that."""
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
        inferred, _ = infer_if_possible(graph.model, self._operators, shapes)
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
            elif (step := added_constant(self._graph, node, 0)) is not None:
                value, added = node.input[0], added + step
            else:
                break
        return value, added

    @cached_property
    def _tables(self) -> list[tuple[Table, Formula]]:
        """Each table with how many positions are asked of it, the smallest table first."""
        graph = self._graph
        tables = [
            table for node in graph.nodes for table in tables_of(graph, node) if table.counter
        ]
        if not tables:
            return []
        inputs: dict[str, list[str]] = {}
        for dim, (name, _) in self._dims.items():
            inputs.setdefault(name, []).append(dim)
        _, values = infer_if_possible(graph.model, self._operators, inputs)
        return [
            (table, needed)
            for table in sorted(tables, key=lambda table: table.rows)
            for needed in _counts(table, values.get(table.counter, Value()))[table.axis :][:1]
            if isinstance(needed, Formula) and is_known(needed)
        ]

    def _is_cause(
        self, table: Table, needed: int, shapes: Mapping[str, Shape], failure: str
    ) -> bool:
        result = table.node.output[0]
        if (table.is_fatal and result in self._always_run) or self._fatal_slices.get(result):
            return True
        # A Slice past the end comes out short, so a later node fails and names both lengths. The
        # runtime also turns a Gather of a range into a Slice.
        if {str(table.rows), str(needed)} <= set(re.findall(r"(?<![\w.:/])\d+\b", failure)):
            return True
        if ops.has(table.node, Trait.EMBEDDING):
            return table.node.op_type in failure
        if ops.has(table.node, Trait.LOOKS_UP):
            found = _BAD_INDEX.search(failure)
            return found is not None and int(found[2]) + 1 == table_rows(self._graph, table.node, 1)
        return bool(self._rejecting(result, shapes))

    def _longest_fitting(
        self, table: Table, needed: Formula, sizes: Mapping[str, int]
    ) -> tuple[str, int, list[str]]:
        """The dim to cut, the most that it may be, and the dims that share the table with it."""

        def changes(dim: str, step: int) -> bool:
            return needed.evaluate({**sizes, dim: sizes[dim] + step}) != needed.evaluate(sizes)

        # Exports list the new tokens before the cache, and the tokens are what a user can cut.
        dim, *rest = (d for d in self._dims if d in needed.names and sizes[d] and changes(d, 1))
        others = [each for each in rest if changes(each, -1)]
        tied = {dim, *rest}.difference(others)  # dims that must be equal, as of ids and their mask
        fitting = bisect(
            range(1, sizes[dim]),
            table.rows,
            key=lambda size: needed.evaluate({**sizes, **dict.fromkeys(tied, int(size))}),
        )
        return dim, fitting, others

    def _describe(self, table: Table, needed: Formula, sizes: Mapping[str, int]) -> str:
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


def _counts(table: Table, count: Value) -> Sequence[object]:
    if table.is_item:
        return () if count.contents is None else list(count.contents.flat)
    return count.shape or ()


def position_limits(graph: Graph) -> Iterator[tuple[str, int]]:
    """Each value that seems to be read from a table of positions, and its most steps."""
    for table in (table for node in graph.nodes for table in tables_of(graph, node)):
        data, limit = table.node.input[0], table.rows - table.skipped
        # A vector that is sliced is a filter or a window, unless it counts up from 0.
        is_vector = table.node.op_type == "Slice" and len(graph.constant_shape(data) or ()) == 1
        is_filter = is_vector and graph.integers(data) != tuple(range(table.rows))
        if limit >= _FEWEST_POSITIONS and not (table.is_fed or is_filter):
            yield table.node.output[0], limit


def length_limits(
    graph: Graph, found: EqualDims, lengths: set[str], pasts: set[str]
) -> dict[str, int]:
    """The most that each of `lengths` can be, if a table has a position for each of its steps."""
    limits: dict[str, int] = {}
    for value, positions in position_limits(graph):
        for count in found.shape(value):
            if isinstance(count, Formula) and len(names := count.names & lengths) == 1:
                [name] = names
                others = {other: int(other not in pasts) for other in count.names}
                with suppress(ShapeError):
                    extras = {count.evaluate(others | {name: n}) - n for n in _PROBE_LENGTHS}
                    if len(extras) == 1:  # the two grow together
                        limits[name] = min(limits.get(name, positions), positions - extras.pop())
    return limits
