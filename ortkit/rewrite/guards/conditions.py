"""The guard for each kind of hazard: its test, its message, and when it can be left out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from onnx import NodeProto

from ortkit.analysis.bounds import IntegerBounds
from ortkit.model import flow
from ortkit.model.graph import operand
from ortkit.model.guards import empty_message
from ortkit.rewrite.guards.nodes import Nodes
from ortkit.runtime.fatal import Empty, Hazard, Index, Items, Outside
from ortkit.shapes.algebra import at_most
from ortkit.shapes.formula import Dim
from ortkit.shapes.value import Value

_CRASH = "ONNX Runtime would crash on that"
_MIN_OF_INTEGERS_SINCE = 12


class Guard(NamedTuple):
    slot: int
    """The operand that passes through it."""
    proves: frozenset[Hashable]
    """What holds once it has passed, so that later nodes need not test it again."""
    write: Callable[[Nodes, str], None]
    """Adds the nodes, which pass on the given value."""


@dataclass
class Site:
    """A node, with what is known before it runs."""

    node: NodeProto
    values: Mapping[str, Value]
    bounds: IntegerBounds
    proved: frozenset[Hashable]
    is_in_body: bool = False

    def guard(self, hazard: Hazard) -> Guard | None:
        """None if the hazard is ruled out."""
        slots = hazard.values if isinstance(hazard, Items) else [hazard.slot]
        if not all(operand(self.node, slot) for slot in slots):
            return None
        if isinstance(hazard, Empty):
            guard = self._empty(hazard)
        elif isinstance(hazard, Items):
            guard = self._items(hazard)
        else:
            guard = self._index(hazard) if isinstance(hazard, Index) else self._outside(hazard)
        return None if guard is None or guard.proves <= self.proved else guard

    def value(self, slot: int) -> Value:
        return self.values.get(operand(self.node, slot)) or Value()

    def _empty(self, hazard: Empty) -> Guard | None:
        name, shape = self.node.input[hazard.slot], self.value(hazard.slot).shape
        message = empty_message(flow.describe_node(self.node), name)
        other = "" if hazard.unless is None else self.node.input[hazard.unless]

        def test(nodes: Nodes) -> str:
            sizes = nodes.slice(nodes.add("Shape", name), hazard.start, hazard.stop)
            is_empty = nodes.add("Not", nodes.is_nonzero(nodes.add("ReduceProd", sizes)))
            if not other:
                return is_empty
            return nodes.add("And", is_empty, nodes.is_nonzero(nodes.add("Size", other)))

        def write(nodes: Nodes, value: str) -> None:
            pattern = self._pattern(hazard, shape)
            if pattern and shape is not None:
                nodes.reshape_or_fail(value, nodes.constant(pattern), message)
            elif pattern and nodes.opset >= _MIN_OF_INTEGERS_SINCE:
                wrong = f"{self._subject} takes {len(pattern)} axes, and {name!r} has not."
                nodes.reshape_or_fail(value, nodes.for_rank(value, pattern, wrong), message)
            else:
                nodes.pass_on(value, nodes.fail_if(test(nodes), message))

        if shape is None:
            return Guard(hazard.slot, frozenset({(name, other, hazard)}), write)
        doubtful = {dim for dim in shape[hazard.start : hazard.stop] if self._may_be_zero(dim)}
        if hazard.unless is None:
            return Guard(hazard.slot, frozenset(doubtful), write)
        others = self.value(hazard.unless).shape or ()
        return Guard(hazard.slot, frozenset((d, others) for d in doubtful - set(others)), write)

    def _pattern(self, hazard: Empty, shape: tuple[Dim, ...] | None) -> list[int] | None:
        """A shape of zeros and one -1, with which a single Reshape is the whole guard.

        That changes nothing, but cannot work out the -1 if any other axis is empty.
        """
        axes = range(hazard.rank or 0 if shape is None else len(shape))
        fatal = axes[hazard.start : hazard.stop]
        doubtful = [axis for axis in axes if shape is None or self._may_be_zero(shape[axis])]
        harmless = [axis for axis in doubtful if axis not in fatal]
        free = harmless or [axis for axis in axes if axis not in doubtful]
        # The runtime fuses away a Reshape whose result it knows the shape of.
        if hazard.unless is not None or len(harmless) > 1 or not free or 0 in (shape or ()):
            return None
        return [-1 if axis == free[0] else 0 for axis in axes]

    def _may_be_zero(self, dim: Dim) -> bool:
        return dim not in self.proved and not at_most(1, dim)

    def _items(self, hazard: Items) -> Guard | None:
        items = {slot: (self.node.input[slot], item) for slot, item in hazard.values.items()}
        if any(self.bounds.excludes(*each) for each in items.values()):
            return None
        found = " where ".join(f"{name!r} holds {item}" for name, item in items.values())
        message = f"{self._subject} cannot run if {found}: {_CRASH}. Keep such values out."

        def write(nodes: Nodes, value: str) -> None:
            tests = [nodes.compare("Equal", name, nodes.constant(i)) for name, i in items.values()]
            matches = reduce(lambda left, right: nodes.add("And", left, right), tests)
            nodes.pass_on(value, nodes.fail_if(nodes.any(matches), message))

        return Guard(max(items), frozenset({tuple(items.values())}), write)

    def _outside(self, hazard: Outside) -> Guard | None:
        name, low, high = self.node.input[hazard.slot], hazard.valid[0], hazard.valid[-1]
        shape = self.value(hazard.slot).shape
        is_of_other_rank = shape is not None and hazard.rank not in (None, len(shape))
        if is_of_other_rank or self.bounds.within(name, low, high):
            return None
        message = f"{self._subject} needs {name!r} to be from {low} to {high}, or else {_CRASH}."

        def write(nodes: Nodes, value: str) -> None:
            test = nodes.any_outside(name, nodes.constant(low), nodes.constant(high))
            nodes.pass_on(value, nodes.fail_if(test, message))

        return Guard(hazard.slot, frozenset({(name, hazard.valid)}), write)

    def _index(self, hazard: Index) -> Guard | None:
        name, table = self.node.input[hazard.slot], self.node.input[hazard.table]
        shape, count = self.value(hazard.table).shape, self.value(hazard.slot).shape
        width = (count[-1] if count else None) if hazard.in_tuples else 1
        axes = range(hazard.axis, hazard.axis + width) if isinstance(width, int) else None
        sizes = tuple(shape[axis] for axis in axes) if shape and axes else ()
        if sizes and all(self.bounds.within(name, -n * hazard.from_end, n - 1) for n in sizes):
            return None
        rows = f", which ends at {sizes[0] - 1}" if [*map(type, sizes)] == [int] else ""
        message = (
            f"{self._subject} got an index beyond its table {table!r}{rows}. Check the inputs that "
            f"{name!r} is computed from."
        )

        def write(nodes: Nodes, value: str) -> None:
            if axes is None:  # as many as the last axis of the indices is long
                size = nodes.add("Gather", nodes.add("Shape", name), nodes.constant(-1))
                first = nodes.constant(hazard.axis)
                chosen = nodes.add("Range", first, nodes.add("Add", first, size), nodes.constant(1))
            else:
                chosen = nodes.constant(axes)
            ends = nodes.add("Gather", nodes.add("Shape", table), chosen)
            low = nodes.add("Mul", ends, nodes.constant(-hazard.from_end))
            test = nodes.any_outside(name, low, nodes.add("Sub", ends, nodes.constant(1)))
            nodes.pass_on(value, nodes.fail_if(test, message))

        proves = (name, sizes or (table, hazard.axis), hazard.from_end)
        return Guard(hazard.slot, frozenset({proves}), write)

    @property
    def _subject(self) -> str:
        return f"The model's {flow.describe_node(self.node)}"
