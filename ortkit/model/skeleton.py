"""A model's nodes, and what its constants are, read from the encoding without importing onnx.

It answers only enough to tell whether a model is worth a closer look. What it cannot tell is None.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ortkit.memory.dtypes import BY_CODE
from ortkit.model import wire
from ortkit.model.names import CONVERSIONS, plain_domain
from ortkit.model.skim import MOST_VALUES_KEPT

_KEEPS_TYPE = frozenset(
    """Abs Add AveragePool BatchNormalization Clip Concat Conv ConvTranspose CumSum Div Einsum Erf
    Exp Expand Flatten Gather GatherElements GatherND Gelu Gemm GlobalAveragePool HardSigmoid
    HardSwish Identity InstanceNormalization LayerNormalization LeakyRelu Log MatMul Max MaxPool Min
    Mul Neg Pad Pow Range Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape
    Resize Sigmoid Slice Softmax Softplus Split Sqrt Squeeze Sub Sum Tanh Tile Transpose
    Unsqueeze""".split()  # noqa: SIM905 - as a list, it would take a line for each
)
# Field numbers are those of onnx.proto.
_GRAPH, _FUNCTIONS, _FUNCTION_NODE = 7, 25, 7
_NODE, _INITIALIZER, _INPUT, _OUTPUT, _VALUE_INFO = 1, 5, 11, 12, 13
_RAW_INTEGERS = {6: "<i4", 7: "<i8"}
_INT64 = 7


class Constant(NamedTuple):
    element: int
    shape: tuple[int, ...]
    integers: tuple[int, ...] | None = None
    """The items of a small int32 or int64 tensor."""


class Node:
    def __init__(self, fields: wire.Message, scope: Scope) -> None:
        self.input, self.output = fields.texts(1), fields.texts(2)
        self.op_type, self.domain = fields.text(4), plain_domain(fields.text(7))
        self.scope, self._fields = scope, fields

    def operand(self, slot: int) -> str:
        return self.input[slot] if slot < len(self.input) else ""

    @cached_property
    def attributes(self) -> dict[str, int | tuple[int, ...]]:
        """Those that are whole numbers, or lists of them."""
        found: dict[str, int | tuple[int, ...]] = {}
        for each in self._fields.messages(5):
            if 3 in each or 8 in each:
                found[each.text(1)] = each.integer(3) if 3 in each else each.integers(8)
        return found

    def nested(self, number: int) -> Iterator[wire.Message]:
        """One field of each of its attributes."""
        return (each.message(number) for each in self._fields.messages(5) if number in each)


class Scope:
    """The nodes of one graph or function, and the values that they can read."""

    def __init__(
        self, nodes: Iterable[wire.Message], graph: wire.Message, outer: Scope | None = None
    ) -> None:
        self.nodes = [Node(each, self) for each in nodes]
        self._graph, self.outer = graph, outer

    def producer(self, value: str) -> Node | None:
        found = self.sources.get(value)
        return found if isinstance(found, Node) else None

    def constant(self, value: str) -> Constant | None:
        """An initializer that no feed can replace, or a Constant."""
        source = self.sources.get(value)
        if not isinstance(source, Node):
            return _tensor(source) if source and value not in self.fed else None
        if source.op_type != "Constant":
            return None
        if tensor := next(source.nested(5), None):
            return _tensor(tensor)
        for numbers in source.attributes.values():
            is_list = isinstance(numbers, tuple)
            items = numbers if isinstance(numbers, tuple) else (numbers,)
            return Constant(_INT64, (len(items),) * is_list, items)
        return None

    def constant_shape(self, value: str) -> tuple[int, ...] | None:
        """The shape of a weight, even one that is cast or dequantised first."""
        for name in self.lineage(value, CONVERSIONS):
            if isinstance(source := self.sources.get(name), wire.Message):
                return _tensor(source).shape
            if found := self.constant(name):
                return found.shape
        return None

    def integers(self, value: str) -> tuple[int, ...] | None:
        """The items of a small integer constant, even one that is cast first."""
        constants = filter(None, map(self.constant, self.lineage(value, CONVERSIONS)))
        return next((constant.integers for constant in constants), None)

    def integer_attribute(self, node: Any, name: str) -> int:
        """0 if the node lacks it."""
        return found if isinstance(found := node.attributes.get(name), int) else 0

    def dtype(self, value: str) -> str:
        """The name of a tensor's dtype, or "" if that takes inference."""
        for name in self.lineage(value, _KEEPS_TYPE):
            if (code := self._element(name)) in BY_CODE:
                return BY_CODE[code].numpy_name
        return ""

    def lineage(self, value: str, op_types: frozenset[str]) -> Iterator[str]:
        """`value`, and the first input of each of these operators behind it."""
        seen = set()
        while value not in seen:  # a damaged graph may have a cycle
            yield value
            seen.add(value)
            if (node := self.producer(value)) and node.op_type in op_types and not node.domain:
                value = node.operand(0) if value == node.output[0] else value

    def _element(self, value: str) -> int:
        node = self.producer(value)
        if node and node.op_type == "Cast":
            return self.integer_attribute(node, "to")
        if node and node.op_type == "Shape":
            return _INT64
        if constant := self.constant(value):
            return constant.element
        port = self.declared.get(value)
        return port.message(2).message(1).integer(1) if port else 0

    @cached_property
    def sources(self) -> dict[str, Node | wire.Message | None]:
        own: dict[str, Node | wire.Message | None] = dict.fromkeys(self.fed)
        own |= {tensor.text(8): tensor for tensor in self._graph.messages(_INITIALIZER)}
        own |= {name: node for node in self.nodes for name in node.output if name}
        return self.outer.sources | own if self.outer else own

    @cached_property
    def declared(self) -> dict[str, wire.Message]:
        lists = map(self._graph.messages, (_OUTPUT, _VALUE_INFO, _INPUT))
        own = {value.text(1): value for values in lists for value in values}
        return self.outer.declared | own if self.outer else own

    @cached_property
    def fed(self) -> set[str]:
        own = {value.text(1) for value in self._graph.messages(_INPUT)}
        return own | self.outer.fed if self.outer else own


def read_nodes(data: bytes) -> list[Node]:
    """Every node of a model, in bodies and functions too. Raises wire.MalformedError."""
    model = wire.Message(data)
    graph = model.message(_GRAPH)
    nodes = [*Scope(graph.messages(_NODE), graph).nodes]
    for function in model.messages(_FUNCTIONS):
        nodes += Scope(function.messages(_FUNCTION_NODE), wire.Message(b"")).nodes
    for node in nodes:  # which reaches those that it adds
        if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
            for body in node.nested(6):
                nodes += Scope(body.messages(_NODE), body, node.scope).nodes
    return nodes


def _tensor(tensor: wire.Message) -> Constant:
    element, shape = tensor.integer(2), tensor.integers(1)
    count = math.prod(shape)
    if element not in _RAW_INTEGERS or not 0 <= count <= MOST_VALUES_KEPT:
        return Constant(element, shape)
    dtype, raw = np.dtype(_RAW_INTEGERS[element]), tensor.raw(9)
    if len(raw) == count * dtype.itemsize:
        return Constant(element, shape, tuple(np.frombuffer(raw, dtype).tolist()))
    items = tensor.integers(7 if element == _INT64 else 5)
    return Constant(element, shape, items if len(items) == count else None)
