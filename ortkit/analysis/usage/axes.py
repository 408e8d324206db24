"""What each axis of an input is for, and whether the input is itself a weight or a state.

Shapes are inferred with a name for every axis, fixed ones included. An axis takes its use from the
first layer in whose operands that name turns up.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache

from onnx import NodeProto

from ortkit import ops
from ortkit.analysis import tracing
from ortkit.analysis.equal_dims import FILTERS, EqualDims, time_axis
from ortkit.errors import ShapeError
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.names import dim_label
from ortkit.ops import Trait
from ortkit.shapes import Operators
from ortkit.shapes.algebra import for_real_sizes
from ortkit.shapes.formula import Dim, Formula, product

# A formula that equals a dim at every real size often has other text, such as "max(n, m)". So it is
# evaluated with that dim at these two sizes, and the other free dims at the third.
_PROBE_SIZES, _OTHER_SIZE = (96, 160), 64
_SIDES = range(2**20)


class AxisUse(Enum):
    BATCH = auto()
    FEATURES = auto()
    SPACE = auto()  # a convolution slides along it
    TIME = auto()  # a recurrent layer steps along it
    SAMPLES = auto()  # it is cut into windows, as sound is
    KERNEL = auto()  # it is a side of a convolution's filters


_SLIDING = (AxisUse.SPACE, AxisUse.SAMPLES)


@dataclass
class AxisUsage:
    """How the graph uses the axes of one input."""

    rank: int | None = None
    uses: dict[int, AxisUse] = field(default_factory=dict)
    sizes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # that fit the weights
    time_axes: set[int] = field(default_factory=set)  # free ones, that set a recurrence's length
    is_state: bool = False
    is_weights: bool = False
    is_broadcast: bool = False  # the graph expands it to whatever shape it needs


def find_layout(graph: Graph, name: str, rank: int | None) -> AxisUsage:
    """What the nearest readers of an input show. `follow_axes` adds the rest."""
    if rank is None:
        readers = tracing.readers_through(graph, name, _keeps_shape)
        rank = next((r for n, slot in readers if not slot and (r := _rank_taken(graph, n))), None)
    axes = range(rank or 0)
    if len(axes) > 3 and {(n.op_type, slot) for n, slot in graph.readers(name)} == {("Expand", 0)}:
        return AxisUsage(rank, sizes=dict.fromkeys(axes, (1,)), is_broadcast=True)
    readers = tracing.readers_through(graph, name, _prepares)
    uses = [(n, slot) for n, slot in readers if not _prepares(n, slot) and n.op_type != "Shape"]
    if not uses or not all(_takes_weights(graph, *use, len(axes)) for use in uses):
        return AxisUsage(rank)
    layout = AxisUsage(rank, is_weights=True)
    for node, slot in graph.readers(name):
        if ops.has(node, FILTERS) and slot == ops.of(node).weight:
            layout.uses |= dict.fromkeys(axes[2:], AxisUse.KERNEL)
            if (groups := attribute(node, "group", 1)) > 1:
                layout.sizes |= {0: (groups,), 1: (1,)}
    return layout


def follow_axes(
    graph: Graph,
    layouts: Mapping[str, AxisUsage],
    declared: Mapping[str, Sequence[object]],
    operators: Operators,
) -> None:
    """Add to the inputs' `layouts` what the layers do with each axis, and what size they need."""
    labels = {n: [dim_label(n, i) for i in range(e.rank)] for n, e in layouts.items() if e.rank}
    found = EqualDims(graph, labels, operators)
    axes = _Axes({name: each for name, each in layouts.items() if not each.is_weights}, declared)
    for node in graph.nodes:
        for slot in ops.of(node).state.values() if ops.has(node, Trait.RECURRENT) else ():
            for name in labels.keys() & tracing.blended(graph, operand(node, slot)):
                layouts[name].is_state = len(labels[name]) > 1
        for dim, use in _uses(found, node):
            axes.note_use(dim, use)
    if recurrent := [node for node in graph.nodes if ops.has(node, Trait.RECURRENT)]:
        # Inference can lose its way without the fixed sizes, as in the If that torch writes for a
        # squeeze. Requests must never be merged along an axis of time, so look again with them.
        sized = {name: [axes.fixed.get(dim, dim) for dim in dims] for name, dims in labels.items()}
        again = EqualDims(graph, sized, operators)
        for dim, use in (each for node in recurrent for each in _uses(again, node)):
            axes.note_use(dim, use)
    for dim, size in found.demanded_sizes():
        axes.note_size(dim, size)
    for dim, size in (*found.demanded_sizes(), *_flattened(graph, found)):
        axes.note_grid(dim, size)


class _Axes:
    """The inputs' axes, by the names that inference knows them by. The first finding counts."""

    def __init__(
        self, layouts: Mapping[str, AxisUsage], declared: Mapping[str, Sequence[object]]
    ) -> None:
        self._axes = {
            dim_label(n, i): (e, i) for n, e in layouts.items() for i in range(e.rank or 0)
        }
        sizes = ((dim_label(n, i), size) for n in layouts for i, size in enumerate(declared[n]))
        self.fixed = {label: size for label, size in sizes if isinstance(size, int)}
        self._sources = cache(self._find_sources)

    def note_use(self, dim: Dim | None, use: AxisUse) -> None:
        for label, is_exact in (sources := self._sources(dim)).items():
            layout, axis = self._axes[label]
            if is_exact or (use in _SLIDING and len(sources) == 1):  # a side may be padded first
                layout.uses.setdefault(axis, use)
            if use is AxisUse.TIME and label not in self.fixed:
                layout.time_axes.add(axis)

    def note_size(self, dim: Formula, size: int) -> None:
        for layout, axis in (self._axes[n] for n, exact in self._sources(dim).items() if exact):
            layout.sizes.setdefault(axis, (size,))
            # Once a mean for each channel is subtracted, layers see that axis as a plain number.
            uses = set(layout.uses.values())
            if AxisUse.FEATURES not in uses and uses & {*_SLIDING, AxisUse.TIME}:
                layout.uses.setdefault(axis, AxisUse.FEATURES)

    def note_grid(self, dim: Formula, size: int) -> None:
        """Exports often leave height and width free, though a later layer takes one size only."""
        sides = {n: self._axes[n] for n in self._sources(dim) if n not in self.fixed}
        others = {name: self.fixed.get(name, 1) for name in dim.names}

        def size_at(side: int) -> int:
            return dim.evaluate(others | dict.fromkeys(sides, side))

        is_open = all(e.uses.get(i) in _SLIDING and i not in e.sizes for e, i in sides.values())
        if is_open and 0 < len(sides) <= 2:
            with suppress(ShapeError):
                first, end = (
                    find(_SIDES, size, key=size_at) for find in (bisect_left, bisect_right)
                )
                # A wide range of fitting sizes says little.
                for layout, axis in sides.values() if first < end <= 2 * first else ():
                    layout.sizes[axis] = (max(range(first, end), key=_roundness),)

    def _find_sources(self, dim: Dim | None) -> dict[str, bool]:
        """The axes that `dim` changes with, each with whether it is just as long."""
        found: dict[str, bool] = {}
        if dim is not None and isinstance(dim := for_real_sizes(dim), Formula):
            others = {name: self.fixed.get(name, _OTHER_SIZE) for name in dim.names}
            for name in dim.names & self._axes.keys():
                with suppress(ShapeError):  # a formula can divide by zero
                    first, second = (dim.evaluate(others | {name: size}) for size in _PROBE_SIZES)
                    if first != second:
                        found[name] = (first, second) == _PROBE_SIZES
        return found


def _uses(found: EqualDims, node: NodeProto) -> Iterator[tuple[Dim | None, AxisUse]]:
    """The dims of a layer's operands, each with what the layer takes it for."""
    op, data = ops.of(node), found.shape(operand(node, 0))
    features, taken = found.features(node)
    if op.has(Trait.RECURRENT):
        for slot in (0, *op.state.values()):
            uses = [AxisUse.BATCH, AxisUse.FEATURES]
            uses.insert(time_axis(node), AxisUse.FEATURES if slot else AxisUse.TIME)
            yield from zip(found.shape(operand(node, slot)), uses, strict=False)
    elif op.has(FILTERS | Trait.POOL) and len(data) > 2:
        # Some exporters write a 1-D convolution as a 2-D one, over an axis added for the purpose.
        sides = [dim for dim in data[2:] if dim != 1]
        is_sound = len(sides) == 1 and taken in (1, 2)
        yield from ((data[0], AxisUse.BATCH), (data[1], AxisUse.FEATURES))
        yield from ((side, AxisUse.SAMPLES if is_sound else AxisUse.SPACE) for side in sides)
    elif node.op_type == "STFT" and len(data) > 1:
        yield data[1], AxisUse.SAMPLES
    elif isinstance(taken, int):
        yield features, AxisUse.FEATURES


def _flattened(graph: Graph, found: EqualDims) -> Iterator[tuple[Formula, int]]:
    """Where a Reshape makes rows of a fixed length, each holds one cell or one whole item."""
    for node in (node for node in graph.nodes if node.op_type == "Reshape" and node.output):
        with suppress(ShapeError, ValueError):  # a formula is too long, or it makes no rows
            (_, *item), (_, row) = found.shape(operand(node, 0)), found.shape(node.output[0])
            size = product(dim or 0 for dim in item)
            one_cell = product(dim for dim in item if isinstance(dim, int))
            if isinstance(size, Formula) and isinstance(row, int) and row != one_cell:
                yield size, row


def _roundness(size: int) -> int:
    """The largest power of two that divides it."""
    return size & -size


def _keeps_shape(node: NodeProto, slot: int) -> bool:
    return ops.has(node, Trait.BROADCASTS if slot else Trait.SAME_SHAPE)


def _rank_taken(graph: Graph, node: NodeProto) -> int | None:
    if ops.has(node, FILTERS):
        return len(graph.constant_shape(operand(node, ops.of(node).weight)) or ())
    if node.op_type == "Transpose":
        return len(attribute(node, "perm", ()))
    return 3 if ops.has(node, Trait.RECURRENT) else 2 if node.op_type == "Gemm" else None


def _prepares(node: NodeProto, slot: int) -> bool:
    return not slot and (ops.has(node, Trait.CONVERTS) or node.op_type == "Transpose")


def _takes_weights(graph: Graph, node: NodeProto, slot: int, rank: int) -> bool:
    op = node.op_type
    if op == "Gather":
        is_lookup = slot == 0 and rank == 2 and not attribute(node, "axis")
        return is_lookup and graph.constant_shape(node.input[1]) is None
    if ops.has(node, Trait.PRODUCT):
        return slot > 0 and rank <= 2 and graph.constant_shape(node.input[0]) is None
    if ops.has(node, Trait.RECURRENT):
        return slot in (1, 2, 3, 7)
    if ops.has(node, Trait.LAYER_NORM):
        return slot in (ops.of(node).weight, ops.of(node).bias)
    return slot > 0 and (ops.has(node, FILTERS | Trait.CHANNEL_NORM) or op == "PRelu")
