"""The sizes that a graph's operators need to be equal, as formulas of the inputs' dims."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TypeAlias

from onnx import ModelProto, NodeProto

from ortkit import ops
from ortkit.analysis.usage import position_limits
from ortkit.analysis.usage.axes import FILTERS, time_axis
from ortkit.errors import ShapeError
from ortkit.memory.spec import TensorSpec
from ortkit.model.graph import Graph, attribute, operand
from ortkit.model.names import dim_label
from ortkit.ops import Trait
from ortkit.shapes import Edge, Formula, Operators
from ortkit.shapes.algebra import for_real_sizes
from ortkit.shapes.formula import Dim, symbol, terms
from ortkit.shapes.graph import infer_if_possible

_Shape: TypeAlias = "Sequence[Dim | None]"
_Pairs: TypeAlias = "Iterable[tuple[Dim | None, Dim | None]]"

_PROBE_LENGTH = 3  # shorter than any table of positions


class EqualDims:
    """What a graph requires of its inputs' dims.

    Args:
        graph: The graph.
        inputs: The shapes of the tensors that are fed, with a name for each free dim.
        operators: The custom operators that the graph may use.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Sequence[int | str]],
        operators: Operators | None = None,
    ) -> None:
        self._graph, model = graph, _without_defaults(graph, inputs)
        self._edges, _ = infer_if_possible(model, operators or Operators(), inputs)

    @cached_property
    def equations(self) -> list[Formula]:
        """Formulas that come to 0 if the sizes fit each other, with no dim broadcast."""
        pairs = dict.fromkeys(pair for node in self._graph.nodes for pair in self._pairs(node))
        gaps = (
            for_real_sizes(a, broadcasts=False) - for_real_sizes(b, broadcasts=False)
            for a, b in pairs
            if a is not None and b is not None and a != b
        )
        return [gap for gap in dict.fromkeys(gaps) if isinstance(gap, Formula)]

    def summed(self) -> set[str]:
        """The dims that a matrix product sums over."""
        products = (node for node in self._graph.nodes if ops.has(node, Trait.PRODUCT))
        dims = (dim for node in products for dim in next(iter(self._pairs(node)), ()))
        return {name for dim in dims if isinstance(dim, Formula) for name in dim.names}

    def length_limits(self, lengths: Collection[str], pasts: Collection[str]) -> dict[str, int]:
        """The most that each of `lengths` can be, if a table has a position for each step."""
        limits: dict[str, int] = {}
        for value, positions in position_limits(self._graph):
            for count in self.shape(value):
                if isinstance(count, Formula) and len(names := count.names & {*lengths}) == 1:
                    [name] = names
                    if (extra := _extra_steps(count, name, pasts)) is not None:
                        limits[name] = min(limits.get(name, positions), positions - extra)
        return limits

    def shape(self, value: str) -> _Shape:
        """A value's dims, or none if its rank is not known."""
        return self._edges.get(value, Edge()).shape or ()

    def _pairs(self, node: NodeProto) -> _Pairs:
        def shape(slot: int) -> _Shape:
            return self.shape(operand(node, slot))

        op, shapes = ops.of(node), [self.shape(name) for name in node.input]
        with suppress(IndexError):  # a rank is unknown, or is one that the runtime will refuse
            if op.has(Trait.BROADCASTS):
                yield from _broadcast(shapes)
            elif op.has(Trait.PRODUCT):
                yield from _product(node, shape)
            elif op.has(FILTERS):
                yield from _convolution(node, shape)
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


def _without_defaults(graph: Graph, fed: Collection[str]) -> ModelProto:
    """The model without the initializers that feeds replace."""
    if all(name in graph.inputs for name in fed):
        return graph.model
    model = ModelProto()
    model.CopyFrom(graph.model)
    del model.graph.initializer[:]
    model.graph.initializer.extend(t for t in graph.model.graph.initializer if t.name not in fed)
    return model


def _extra_steps(count: Formula, name: str, pasts: Collection[str]) -> int | None:
    """How far `count` is above the dim `name`, if the two grow together."""
    others = {other: int(other not in pasts) for other in count.names}
    with suppress(ShapeError):
        first, *rest = (
            count.evaluate(others | {name: size}) - size
            for size in range(_PROBE_LENGTH, _PROBE_LENGTH + 3)
        )
        return first if rest == [first, first] else None
    return None


def _broadcast(shapes: Sequence[_Shape]) -> _Pairs:
    for axis in range(1, max(map(len, shapes), default=0) + 1):
        dims = [each[-axis] for each in shapes if len(each) >= axis and each[-axis] != 1]
        yield from ((dims[0], other) for other in dims[1:])


def _product(node: NodeProto, shape: Callable[[int], _Shape]) -> _Pairs:
    left, right = list(shape(0)), list(shape(ops.of(node).weight))
    for dims, flag in ((left, "transA"), (right, "transB")):
        if attribute(node, flag):
            dims[-2:] = dims[-2:][::-1]
    yield left[-1], right[-2 if len(right) > 1 else 0]  # first, for `EqualDims.summed`
    yield from _broadcast([left[:-2], right[:-2]])
    if node.op_type == "Gemm":
        yield from _broadcast([(left[0], right[1]), shape(2)])


def _convolution(node: NodeProto, shape: Callable[[int], _Shape]) -> _Pairs:
    filters, groups = shape(ops.of(node).weight), attribute(node, "group", 1)
    taken, given = None if filters[1] is None else filters[1] * groups, filters[0]
    if node.op_type == "ConvTranspose":
        taken, given = given, taken
    yield from zip(filters[2:], attribute(node, "kernel_shape", ()), strict=False)
    yield shape(0)[1], taken
    if bias := ops.of(node).bias:
        yield shape(bias)[0], given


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
    for slot, dims in wanted.items() if hidden else ():
        yield from zip(shape(slot), dims, strict=False)
