"""A model's nodes, and what its constants are, read from the encoding without importing onnx.

It answers only enough to tell whether a model is worth a closer look. What it cannot tell is None.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ortkit.memory.dtypes import BY_CODE
from ortkit.model import wire
from ortkit.model.names import CONVERSIONS, plain_domain

_MOST_VALUES_READ = 1024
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
_LONGEST_HEAD = 1024


class Constant(NamedTuple):
    element: int
    shape: tuple[int, ...]
    integers: tuple[int, ...] | None = None
    """The items of a small int32 or int64 tensor."""


class Node:
    """One node, which can be asked about for as long as the model's data is open."""

    def __init__(self, data: wire.Data, span: wire.Span, scope: Scope) -> None:
        self.op_type, self.domain, self.scope = "", "", scope
        self.input: list[str] = []
        self.output: list[str] = []
        self._data = data
        self._attributes: list[wire.Span] = []
        for number, start, end, text in _fields(data, span):
            if number == 1:
                self.input.append(text.decode(errors="replace"))
            elif number == 2:
                self.output.append(text.decode(errors="replace"))
            elif number == 4:
                self.op_type = text.decode(errors="replace")
            elif number == 5:
                self._attributes.append((start, end))
            elif number == 7:
                self.domain = plain_domain(text.decode(errors="replace"))

    def operand(self, slot: int) -> str:
        return self.input[slot] if slot < len(self.input) else ""

    @cached_property
    def attributes(self) -> dict[str, int | tuple[int, ...]]:
        """Those that are whole numbers, or lists of them."""
        found: dict[str, int | tuple[int, ...]] = {}
        for span in self._attributes:
            name = wire.text(self._data, span, 1)
            if numbers := wire.integers(self._data, span, 3):
                found[name] = numbers[0]
            elif numbers := wire.integers(self._data, span, 8):
                found[name] = numbers
        return found

    def nested(self, number: int) -> Iterator[wire.Span]:
        """One field of each of its attributes."""
        for span in self._attributes:
            yield from wire.children(self._data, span, number)


class Scope:
    """The values that the nodes of one graph or function can read."""

    def __init__(self, data: wire.Data, outer: Scope | None = None) -> None:
        self._data = data
        self.nodes: list[Node] = []
        self.weights: list[wire.Span] = []
        self.ports: list[wire.Span] = []
        self.inputs: list[wire.Span] = []
        self._outer = outer

    def producer(self, value: str) -> Node | None:
        found = self.sources.get(value)
        return found if isinstance(found, Node) else None

    def constant(self, value: str) -> Constant | None:
        """An initializer that no feed can replace, or a Constant."""
        source = self.sources.get(value)
        if not isinstance(source, Node):
            return _tensor(self._data, source) if source and value not in self.fed else None
        if source.op_type != "Constant":
            return None
        if span := next(source.nested(5), None):
            return _tensor(self._data, span)
        for numbers in source.attributes.values():
            is_list = isinstance(numbers, tuple)
            items = numbers if isinstance(numbers, tuple) else (numbers,)
            return Constant(_INT64, (len(items),) * is_list, items)
        return None

    def constant_shape(self, value: str) -> tuple[int, ...] | None:
        """The shape of a weight, even one that is cast or dequantised first."""
        for name in self.lineage(value, CONVERSIONS):
            if isinstance(source := self.sources.get(name), tuple):
                return _tensor(self._data, source).shape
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
        tensor_type = next(wire.children(self._data, port, 2, 1), None) if port else None
        return (wire.integer(self._data, tensor_type, 1) or 0) if tensor_type else 0

    @cached_property
    def sources(self) -> dict[str, Node | wire.Span | None]:
        own: dict[str, Node | wire.Span | None] = dict.fromkeys(self.fed)
        own |= {wire.text(self._data, span, 8): span for span in self.weights}
        own |= {name: node for node in self.nodes for name in node.output if name}
        return self._outer.sources | own if self._outer else own

    @cached_property
    def declared(self) -> dict[str, wire.Span]:
        own = {wire.text(self._data, span, 1): span for span in (*self.ports, *self.inputs)}
        return self._outer.declared | own if self._outer else own

    @cached_property
    def fed(self) -> set[str]:
        own = {wire.text(self._data, span, 1) for span in self.inputs}
        return own | self._outer.fed if self._outer else own


def _fields(data: wire.Data, node: wire.Span) -> list[tuple[int, int, int, bytes]]:
    """Each field of a node, with where it lies and, unless it is an attribute, its bytes."""
    # Every load pays for this on every node, and short fields need little of `wire.fields`.
    found, index, (first, last) = [], 0, node
    head = data.read(first, min(last, first + _LONGEST_HEAD))
    while index + 1 < len(head):
        tag, size = head[index], head[index + 1]
        start, end = index + 2, index + 2 + size
        if (tag | size) >= 0x80 or tag & 7 != wire.NESTED or end > len(head):
            break
        found.append((tag >> 3, first + start, first + end, head[start:end]))
        index = end
    for number, _, span in wire.fields(data, (first + index, last)) if first + index < last else ():
        found.append((number, *span, b"" if number == 5 else data.read(*span)))
    return found


def read_nodes(data: wire.Data) -> list[Node]:
    """Every node, in bodies and functions too. Raises wire.MalformedError."""
    model, nodes = (0, len(data)), []
    for function in wire.children(data, model, _FUNCTIONS):
        scope = Scope(data)
        scope.nodes = [Node(data, n, scope) for n in wire.children(data, function, _FUNCTION_NODE)]
        nodes += scope.nodes
    for graph in wire.children(data, model, _GRAPH):
        nodes += _read_graph(data, graph, None)
    for node in nodes:  # which reaches those that it adds
        if node.op_type in ("If", "Loop", "Scan", "SequenceMap"):
            for body in node.nested(6):
                nodes += _read_graph(data, body, node.scope)
    return nodes


def _read_graph(data: wire.Data, graph: wire.Span, outer: Scope | None) -> list[Node]:
    scope = Scope(data, outer)
    lists = {_INITIALIZER: scope.weights, _INPUT: scope.inputs}
    lists |= dict.fromkeys((_OUTPUT, _VALUE_INFO), scope.ports)
    for number, wire_type, span in wire.fields(data, graph):
        if wire_type == wire.NESTED and number == _NODE:
            scope.nodes.append(Node(data, span, scope))
        elif wire_type == wire.NESTED and number in lists:
            lists[number].append(span)
    return scope.nodes


def _tensor(data: wire.Data, span: wire.Span) -> Constant:
    element, shape = wire.integer(data, span, 2) or 0, wire.integers(data, span, 1)
    count = math.prod(shape)
    if element not in _RAW_INTEGERS or not 0 <= count <= _MOST_VALUES_READ:
        return Constant(element, shape)
    dtype, raw = np.dtype(_RAW_INTEGERS[element]), next(wire.children(data, span, 9), None)
    if raw and raw[1] - raw[0] == count * dtype.itemsize:
        return Constant(element, shape, tuple(np.frombuffer(data.read(*raw), dtype).tolist()))
    items = wire.integers(data, span, 7 if element == _INT64 else 5)
    return Constant(element, shape, items if len(items) == count else None)
