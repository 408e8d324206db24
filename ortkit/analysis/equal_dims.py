"""The sizes that a graph's operators need to be equal, as formulas of the inputs' dims."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from onnx import NodeProto

from ortkit import ops
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.names import dim_label
from ortkit.ops import Trait
from ortkit.ops.record import ML
from ortkit.shapes import Edge, Formula, Operators
from ortkit.shapes.algebra import for_real_sizes
from ortkit.shapes.formula import Dim, symbol, terms
from ortkit.shapes.graph import infer_as_given

_Shape: TypeAlias = "Sequence[Dim | None]"
_Pairs: TypeAlias = "Iterable[tuple[Dim | None, Dim | None]]"

FILTERS = Trait.CONVOLUTION | Trait.TRANSPOSED_CONVOLUTION


class EqualDims:
    """What a graph requires of its inputs' dims.

    Args:
        graph: The graph.
        inputs: The shapes of the tensors that are fed, with a name for each free dim. They replace
            what the model declares.
        operators: The custom operators that the graph may use.
    """

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Sequence[int | str]], operators: Operators
    ) -> None:
        self._graph, self._edges = graph, infer_as_given(graph.model, operators, inputs)

    @cached_property
    def equations(self) -> list[Formula]:
        """Formulas that come to 0 if the sizes fit each other, with no dim broadcast."""
        gaps = (
            for_real_sizes(a, broadcasts=False) - for_real_sizes(b, broadcasts=False)
            for a, b in self._unequal
        )
        return [gap for gap in dict.fromkeys(gaps) if isinstance(gap, Formula)]

    def demanded_sizes(self) -> list[tuple[Formula, int]]:
        """The formulas that have to come to a fixed number, each with that number."""
        pairs = (pair for a, b in self._unequal for pair in ((a, b), (b, a)))
        return [(a, b) for a, b in pairs if isinstance(a, Formula) and isinstance(b, int)]

    def summed(self) -> set[str]:
        """The dims that a matrix product sums over."""
        products = (node for node in self._graph.nodes if ops.has(node, Trait.PRODUCT))
        dims = (dim for node in products for dim in self.features(node))
        return {name for dim in dims if isinstance(dim, Formula) for name in dim.names}

    def features(self, node: NodeProto) -> tuple[Dim | None, Dim | None]:
        """How many features or channels a layer is given, and how many its weights take."""
        op, data = ops.of(node), self.shape(operand(node, 0))
        weights = self.shape(operand(node, op.weight))
        with suppress(IndexError):  # a rank is unknown, or is one that the runtime will refuse
            if op.has(Trait.PRODUCT):
                is_last = attribute(node, "transB") or len(weights) == 1
                return data[-2 if attribute(node, "transA") else -1], weights[-1 if is_last else -2]
            if op.has(FILTERS):
                return data[1], _channels(node, weights)[0]
            if op.has(Trait.LAYER_NORM) and op.has(Trait.SAME_SHAPE) and weights[-1] != 1:
                return data[-1], weights[-1]
            if op.has(Trait.PACKED_PRODUCT) and attribute(node, "transB", 1):
                return data[-1], attribute(node, "K")
            if op.domain == ML:
                return data[-1], _columns(node)
        return None, None

    def shape(self, value: str) -> _Shape:
        """A value's dims, or none if its rank is not known."""
        return self._edges.get(value, Edge()).shape or ()

    @cached_property
    def _unequal(self) -> list[tuple[Dim, Dim]]:
        pairs = dict.fromkeys(pair for node in self._graph.nodes for pair in self._pairs(node))
        return [(a, b) for a, b in pairs if a is not None and b is not None and a != b]

    def _pairs(self, node: NodeProto) -> _Pairs:
        def shape(slot: int) -> _Shape:
            return self.shape(operand(node, slot))

        op, shapes = ops.of(node), [self.shape(name) for name in node.input]
        yield self.features(node)
        with suppress(IndexError):
            if op.has(Trait.BROADCASTS):
                yield from _broadcast(shapes)
            elif op.has(Trait.PRODUCT):
                yield from _broadcast([shape(0)[:-2], shape(op.weight)[:-2]])
                added = shape(2) if node.op_type == "Gemm" else ()
                yield from _broadcast([self.shape(node.output[0]), added])
            elif op.has(FILTERS):
                filters, bias = shape(op.weight), shape(op.bias) if op.bias else ()
                yield from zip(filters[2:], attribute(node, "kernel_shape", ()), strict=False)
                yield bias[0], _channels(node, filters)[1]
            elif op.gates:
                yield from _recurrent(node, shape)
            elif node.op_type == "GroupQueryAttention":
                yield from ((shape(past)[3], head_size(node, shape(0))) for past in (3, 4))
            elif op.has(Trait.CHANNEL_NORM):
                yield from ((shape(0)[1], each[0]) for each in shapes[1:])
            elif node.op_type == "Concat":
                joined = range(len(shapes[0]))[attribute(node, "axis", 0)]
                for axis, (first, *others) in enumerate(zip(*shapes, strict=False)):
                    yield from ((first, other) for other in others if axis != joined)


def named_shapes(
    specs: Mapping[str, TensorSpec], label: Callable[[str, int, str | None], str] = dim_label
) -> dict[str, list[int | str]]:
    """The shapes of the tensors of known rank, with `label(input, axis, dim)` for each free dim."""
    return {
        name: [d if isinstance(d, int) else label(name, i, d) for i, d in enumerate(spec.shape)]
        for name, spec in specs.items()
        if spec.kind == "tensor" and spec.shape is not None and not spec.optional
    }


def solve(equation: Formula, name: str) -> tuple[Dim, int] | None:
    """The dim `name` as a numerator and a divisor, if the equation is linear in it."""
    alone = terms(symbol(name))[0][0]
    factor = dict(terms(equation)).get(alone, 0)
    rest = equation - factor * symbol(name)
    if not factor or (isinstance(rest, Formula) and name in rest.names):
        return None
    return (rest, -factor) if factor < 0 else (-rest, factor)


def head_size(node: NodeProto, query: _Shape) -> Dim | None:
    """That of a GroupQueryAttention, whose query may be packed with its keys and values."""
    heads = attribute(node, "num_heads", 0)
    heads += 0 if operand(node, 1) else 2 * attribute(node, "kv_num_heads", 0)
    is_plain = heads and not attribute(node, "kv_cache_bit_width")
    return query[2] // heads if is_plain and len(query) == 3 and query[2] else None


def time_axis(recurrent: NodeProto) -> int:
    """The time axis of a recurrent layer's data: 0 or 1. The other of the two is the batch."""
    return 1 if attribute(recurrent, "layout") else 0


def _broadcast(shapes: Sequence[_Shape]) -> _Pairs:
    for axis in range(1, max(map(len, shapes), default=0) + 1):
        dims = [each[-axis] for each in shapes if len(each) >= axis and each[-axis] != 1]
        yield from ((dims[0], other) for other in dims[1:])


def _channels(node: NodeProto, filters: _Shape) -> tuple[Dim | None, Dim | None]:
    """How many channels a convolution takes, and how many it gives."""
    grouped = filters[1] and filters[1] * attribute(node, "group", 1)
    return (grouped, filters[0]) if ops.has(node, Trait.CONVOLUTION) else (filters[0], grouped)


def _columns(node: NodeProto) -> int | None:
    """How many columns a classical model reads."""
    if node.op_type in ("LinearClassifier", "LinearRegressor"):
        return len(attribute(node, "coefficients", ())) // len(attribute(node, "intercepts") or [0])
    if features := attribute(node, "nodes_featureids"):
        return int(max(features)) + 1
    return count if (count := len(attribute(node, "scale", ()))) > 1 else None


def _recurrent(node: NodeProto, shape: Callable[[int], _Shape]) -> _Pairs:
    hidden, data = attribute(node, "hidden_size", 0), shape(0)
    ways, gates = 1 + (attribute(node, "direction") == b"bidirectional"), ops.of(node).gates
    state = (data[0], ways, hidden) if time_axis(node) else (ways, data[1], hidden)
    wanted = {
        1: (ways, gates * hidden, data[2]),
        2: (ways, gates * hidden, hidden),
        3: (ways, 2 * gates * hidden),
        5: state,
        6: state,
        7: (ways, 3 * hidden),
    }
    if node.op_type == "DynamicQuantizeLSTM":  # its weights are transposed
        wanted |= {1: (ways, data[2], gates * hidden), 2: (ways, hidden, gates * hidden)}
    for slot, dims in wanted.items() if hidden else ():
        yield from zip(shape(slot), dims, strict=False)
