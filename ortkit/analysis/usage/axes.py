"""What each axis of an input is for, and whether the input is itself a weight.

Both are found by following the input to the first layer with weights.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from onnx import NodeProto

from ortkit import ops
from ortkit.analysis.usage.grid import fitting_sides
from ortkit.model.graph import Graph, attribute, operand
from ortkit.ops import Trait

# For each axis of a value, the axis of the input that it still is, or None.
Axes = tuple[int | None, ...]

FILTERS = Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION


class AxisUse(Enum):
    BATCH = auto()
    FEATURES = auto()
    SPACE = auto()  # a convolution slides along it
    TIME = auto()  # a recurrent layer steps along it
    SAMPLES = auto()  # it is cut into windows, as sound is
    KERNEL = auto()  # it is a side of a convolution's filters


@dataclass
class AxisUsage:
    """How the graph uses the axes of one input."""

    rank: int | None = None
    uses: dict[int, AxisUse] = field(default_factory=dict)
    sizes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # that fit the weights
    # Axes that a recurrent layer steps along, at any depth. `ModelAnalysis` fills this in.
    time_axes: set[int] = field(default_factory=set)
    is_state: bool = False
    is_weights: bool = False
    is_broadcast: bool = False  # the graph expands it to whatever shape it needs


@dataclass(frozen=True)
class _Finding:
    axis: int | None
    use: AxisUse | None = None
    sizes: tuple[int, ...] = ()
    is_state: bool = False


_Place = tuple[str, Axes]
_Distances = dict[_Finding, int]  # in nodes, the nearest first


def trace_layout(graph: Graph, name: str, rank: int | None) -> AxisUsage:
    layout = AxisUsage(_demanded_rank(graph, name) if rank is None else rank)
    start: Axes = tuple(range(layout.rank or 0))
    if len(start) > 3 and {(n.op_type, slot) for n, slot in graph.readers(name)} == {("Expand", 0)}:
        return AxisUsage(
            layout.rank, sizes=dict.fromkeys(range(len(start)), (1,)), is_broadcast=True
        )
    for finding in graph.fold((name, start), _next_places, _nearest_findings):
        layout.is_state |= finding.is_state
        if finding.axis is not None and finding.use:
            layout.uses.setdefault(finding.axis, finding.use)
        if finding.axis is not None and finding.sizes:
            layout.sizes.setdefault(finding.axis, finding.sizes)
    return layout


def _next_places(graph: Graph, place: _Place) -> Iterator[_Place]:
    value, axes = place
    for node, slot in graph.readers(value):
        moved = _move(graph, node, slot, axes)
        if any(axis is not None for axis in moved):
            yield node.output[0], moved


def _nearest_findings(graph: Graph, place: _Place, known: dict[_Place, _Distances]) -> _Distances:
    """The findings that no nearer layer overrules."""
    value, axes = place
    found: list[tuple[_Finding, int]] = []
    for node, slot in graph.readers(value):
        found += [(finding, 0) for finding in _findings(graph, node, slot, axes)]
        if ops.has(node, Trait.RECURRENT) and slot in (5, 6):
            found.append((_Finding(None, is_state=True), 0))
    for later in _next_places(graph, place):
        found += [(finding, distance + 1) for finding, distance in known.get(later, {}).items()]
    nearest: dict[object, tuple[_Finding, int]] = {}
    for finding, distance in sorted(found, key=lambda each: each[1]):
        subject = finding.axis, bool(finding.use), bool(finding.sizes), finding.is_state
        nearest.setdefault(subject, (finding, distance))
    return dict(nearest.values())


def time_axis(recurrent: NodeProto) -> int:
    """The time axis of a recurrent layer's data: 0 or 1. The other of the two is the batch."""
    return 1 if attribute(recurrent, "layout") else 0


def _demanded_rank(graph: Graph, name: str) -> int | None:
    readers = _readers_behind(graph, name, _keeps_shape)
    return next((rank for n, slot in readers if not slot and (rank := _rank_taken(graph, n))), None)


def _readers_behind(
    graph: Graph, name: str, passes_on: Callable[[NodeProto, int], bool]
) -> Iterator[tuple[NodeProto, int]]:
    """The readers of a value, and in turn those of each reader that `passes_on` accepts."""
    pending, seen = [name], {name}
    while pending:
        for node, slot in graph.readers(pending.pop()):
            yield node, slot
            if passes_on(node, slot) and node.output[0] not in seen:
                seen.add(node.output[0])
                pending.append(node.output[0])


def _rank_taken(graph: Graph, node: NodeProto) -> int | None:
    if ops.has(node, FILTERS):
        return len(graph.constant_shape(operand(node, ops.of(node).weight)) or ())
    if node.op_type == "Transpose":
        return len(attribute(node, "perm", ()))
    return 3 if ops.has(node, Trait.RECURRENT) else 2 if node.op_type == "Gemm" else None


def _keeps_shape(node: NodeProto, slot: int) -> bool:
    return ops.has(node, Trait.BROADCASTS if slot else Trait.SAME_SHAPE)


def _findings(graph: Graph, node: NodeProto, slot: int, axes: Axes) -> Iterator[_Finding]:
    op = node.op_type
    if not axes:
        return
    if ops.has(node, Trait.RECURRENT) and len(axes) == 3:
        yield from _recurrent(graph, node, slot, axes)
    elif op in ("Add", "Sub", "Mul", "Div"):
        shape = graph.constant_shape(node.input[1 - slot]) or ()
        aligned = zip(axes[::-1], shape[::-1], strict=False)
        yield from (_Finding(axis, sizes=(size,)) for axis, size in aligned if size > 1)
    elif slot > 0:
        return
    elif ops.has(node, FILTERS | Trait.POOL) and len(axes) > 2:
        yield from _sliding(graph, node, axes)
    elif op == "STFT" and len(axes) > 1:
        yield _Finding(axes[1], AxisUse.SAMPLES)
    elif size := _features_taken(graph, node):
        yield _Finding(axes[-1], AxisUse.FEATURES, (size,))


def _features_taken(graph: Graph, node: NodeProto) -> int | None:
    weights = graph.constant_shape(operand(node, ops.of(node).weight)) or ()
    if ops.has(node, Trait.PRODUCT) and len(weights) == 2 and not attribute(node, "transA"):
        return weights[attribute(node, "transB", 0)]
    if ops.has(node, Trait.LAYER_NORM) and _keeps_shape(node, 0) and len(weights) == 1:
        return weights[0]
    if ops.has(node, Trait.PACKED_PRODUCT) and attribute(node, "transB", 1):
        return int(attribute(node, "K"))
    if node.op_type == "Scaler" and len(attribute(node, "scale", ())) > 1:
        return len(attribute(node, "scale"))
    if node.op_type in ("LinearClassifier", "LinearRegressor"):
        return len(attribute(node, "coefficients")) // len(attribute(node, "intercepts") or [0])
    if features := node.op_type.startswith("TreeEnsemble") and attribute(node, "nodes_featureids"):
        return int(max(features)) + 1
    return None


def _sliding(graph: Graph, node: NodeProto, axes: Axes) -> Iterator[_Finding]:
    weights = graph.constant_shape(operand(node, ops.of(node).weight)) or ()
    channels: tuple[int, ...] = ()
    if len(weights) == len(axes):
        transposed = node.op_type == "ConvTranspose"
        channels = (weights[0] if transposed else weights[1] * attribute(node, "group", 1),)
    yield _Finding(axes[0], AxisUse.BATCH)
    yield _Finding(axes[1], AxisUse.FEATURES, channels)
    # Some exporters write a 1-D convolution as a 2-D one, over an axis added for the purpose.
    is_line = len(axes) == 3 or (
        len(axes) == 4 and (None, 1) in zip(axes[2:], weights[2:], strict=False)
    )
    is_sound = is_line and channels in ((1,), (2,))
    sides = fitting_sides(graph, node, len(axes) - 2)
    for axis in axes[2:]:
        yield _Finding(axis, AxisUse.SAMPLES if is_sound else AxisUse.SPACE, sides)


def _recurrent(graph: Graph, node: NodeProto, slot: int, axes: Axes) -> Iterator[_Finding]:
    outer, batch, features = axes
    if time_axis(node):
        outer, batch = batch, outer
    weights = graph.constant_shape(node.input[1 if slot == 0 else 2]) or ()
    if node.op_type == "DynamicQuantizeLSTM" and len(weights) == 3:  # its weights are transposed
        weights = (weights[0], weights[2], weights[1])
    if slot in (0, 5, 6):
        yield _Finding(batch, AxisUse.BATCH)
        yield _Finding(features, AxisUse.FEATURES, weights[2:])
    if slot == 0:
        yield _Finding(outer, AxisUse.TIME)
    elif slot in (5, 6):
        yield _Finding(outer, AxisUse.FEATURES, weights[:1])


def _move(graph: Graph, node: NodeProto, slot: int, axes: Axes) -> Axes:
    """Where the axes are in the node's first output. Empty if they cannot be followed."""
    op = node.op_type
    if op in ("Gather", "GatherBlockQuantized") and slot == 1:  # an embedding adds features
        table = graph.constant_shape(node.input[0])
        return (*axes, *[None] * (len(table) - 1)) if table else ()
    if _keeps_shape(node, slot):
        shapes = [graph.constant_shape(name) for name in node.input]
        if len(axes) == 1 and shapes.count(None) > 1:
            return ()  # it may be broadcast to any rank
        return (*[None] * max(len(shape or ()) - len(axes) for shape in shapes), *axes)
    if op == "Concat":
        return _forget(axes, (attribute(node, "axis", 0),))
    if op == "Reshape" and slot == 0:
        return _with_unit_axes(axes, _target_shape(graph, node))
    return _rearrange(graph, node, axes) if slot == 0 and axes else ()


def _rearrange(graph: Graph, node: NodeProto, axes: Axes) -> Axes:
    op, rank = node.op_type, len(axes)
    listed = attribute(node, "axes") or graph.integers(operand(node, 3 if op == "Slice" else 1))
    if op == "Transpose":
        order = attribute(node, "perm", range(rank)[::-1])
        return tuple(axes[index] for index in order) if len(order) == rank else ()
    if op == "Unsqueeze" and listed:
        added, old = {index % (rank + len(listed)) for index in listed}, iter(axes)
        return tuple(None if i in added else next(old) for i in range(rank + len(added)))
    if op == "Squeeze" and listed:
        return _remove(axes, listed)
    if op == "Gather" and graph.constant_shape(node.input[1]) == ():
        return _remove(axes, (attribute(node, "axis", 0),))
    if op == "Slice" and listed:
        return _forget(axes, listed)
    if ops.has(node, Trait.PRODUCT):
        return _forget(axes, (-1,))
    return axes if op == "Pad" else ()


def _target_shape(graph: Graph, reshape: NodeProto) -> list[int | None]:
    """The sizes that a Reshape asks for, with None for those that are computed at run time."""
    target = operand(reshape, 1)
    if not (joined := graph.producer(target, "Concat")):
        return list(graph.integers(target) or ())
    return [size for piece in joined.input for size in graph.integers(piece) or (None,)]


def _with_unit_axes(axes: Axes, target: list[int | None]) -> Axes:
    """`axes` after a reshape, if all that it does is add axes of size 1."""
    kept, old = [size for size in target if size != 1], iter(axes)
    if not len(axes) == len(kept) < len(target) or any(size and size > 1 for size in kept):
        return ()
    return tuple(None if size == 1 else next(old) for size in target)


def _remove(axes: Axes, indices: tuple[int, ...]) -> Axes:
    gone = {index % len(axes) for index in indices}
    return tuple(axis for index, axis in enumerate(axes) if index not in gone)


def _forget(axes: Axes, indices: tuple[int, ...]) -> Axes:
    """`axes` with None for those whose size the node changes."""
    return tuple(
        None if index in indices or index - len(axes) in indices else axis
        for index, axis in enumerate(axes)
    )


def mark_weights(graph: Graph, name: str, layout: AxisUsage) -> None:
    """Note in `layout` if every node that uses the input takes it as weights."""
    readers, rank = _readers_behind(graph, name, _prepares), layout.rank or 0
    uses = [(n, slot) for n, slot in readers if not _prepares(n, slot) and n.op_type != "Shape"]
    layout.is_weights = bool(uses) and all(_takes_weights(graph, *use, rank) for use in uses)
    for node, slot in graph.readers(name) if layout.is_weights else ():
        if ops.has(node, FILTERS) and slot == ops.of(node).weight:
            layout.uses |= dict.fromkeys(range(2, rank), AxisUse.KERNEL)
            if (groups := attribute(node, "group", 1)) > 1:
                layout.sizes |= {0: (groups,), 1: (1,)}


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
