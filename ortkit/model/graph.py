"""A model's graph, indexed for tracing values through it. Weights are known by shape only."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import onnx
from numpy.typing import NDArray

from ortkit.errors import ModelError
from ortkit.model import flow
from ortkit.model.functions import inline
from ortkit.model.guards import remove_guards
from ortkit.model.names import CONVERSIONS
from ortkit.model.reading import NameEncodingError, constant_tensor, read_structure
from ortkit.model.skim import MOST_VALUES_KEPT
from ortkit.model.source import ModelSource

_Place = TypeVar("_Place", bound=Hashable)
_Summary = TypeVar("_Summary")


class Graph:
    """The nodes of a model, bodies included, looked up by the values that they read and write.

    Stand-in "BodyInput" and "BodyOutput" nodes connect each body to the node that owns it.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, top = model, model.graph
        weights = flow.weight_names(top)
        self.inputs = {value.name: value.type for value in top.input if value.name not in weights}
        self.feedable = {value.name: index for index, value in enumerate(top.input)}
        """The position of each input, including those that have a default."""
        self.outputs = [value.name for value in top.output]
        self.nodes: list[onnx.NodeProto] = []
        self.made_by: dict[str, onnx.NodeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}
        self._readers: dict[str, list[tuple[onnx.NodeProto, int]]] = {
            name: [] for name in (*self.inputs, *weights)
        }
        self._carried_to: dict[str, list[str]] = {}
        """For a result of a loop's body, the inputs that it becomes in the next iteration."""
        self._folds: dict[object, dict[Any, Any]] = {}
        self._index(top)

    def readers(self, value: str) -> list[tuple[onnx.NodeProto, int]]:
        """The nodes that read `value`, each with the position at which it does."""
        return self._readers.get(value, [])

    def producer(self, value: str, *op_types: str) -> onnx.NodeProto | None:
        """The node that writes `value`. With `op_types`, only if it is one of those operators."""
        node = self.made_by.get(value)
        return node if node and (not op_types or flow.operator_name(node) in op_types) else None

    def downstream(
        self, values: Iterable[str], skip: Collection[str] = (), resized: Collection[str] = ()
    ) -> set[str]:
        """`values` and everything computed from their contents, without passing through `skip`.

        Shape and Size nodes are followed only from the values in `resized`.
        """
        reached: set[str] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value and value not in reached and value not in skip:
                reached.add(value)
                pending += self._carried_to.get(value, ())
                for node, _ in self.readers(value):
                    if node.op_type not in ("Shape", "Size") or value in resized:
                        pending += node.output
        return reached

    def fold(
        self,
        start: _Place,
        neighbours: Callable[[Graph, _Place], Iterable[_Place]],
        summarise: Callable[[Graph, _Place, dict[_Place, _Summary]], _Summary],
    ) -> _Summary:
        """Summarise a place after its neighbours. Each is visited once, however many calls ask.

        `summarise` gets the summaries so far. A neighbour is missing from them only in a cycle.
        """
        known: dict[_Place, _Summary] = self._folds.setdefault(summarise, {})
        pending, started = [(start, False)], set()
        while pending:
            place, is_ready = pending.pop()
            if is_ready:
                known[place] = summarise(self, place, known)
            elif place not in known and place not in started:
                started.add(place)
                pending.append((place, True))
                pending += [(each, False) for each in neighbours(self, place)]
        return known[start]

    def constant_shape(self, value: str) -> tuple[int, ...] | None:
        """The shape of a constant, even one that is cast, dequantised or transposed first."""
        value = self._origin(value)
        if value in self._constants:
            return tuple(self._constants[value].dims)
        node = self.producer(value)
        if node is None:
            return None
        if node.op_type == "Transpose" and (shape := self.constant_shape(node.input[0])):
            return tuple(shape[axis] for axis in attribute(node, "perm", range(len(shape))[::-1]))
        if node.op_type == "ConstantOfShape":
            return self.integers(node.input[0])
        return None

    def constant(self, value: str) -> NDArray[Any] | None:
        """The contents of a small constant."""
        tensor = self._constants.get(self._origin(value))
        if tensor is None or tensor.data_location == onnx.TensorProto.EXTERNAL:
            return None
        is_small = math.prod(tensor.dims) <= MOST_VALUES_KEPT
        return onnx.numpy_helper.to_array(tensor) if is_small else None

    def integers(self, value: str) -> tuple[int, ...] | None:
        """The contents of a small constant, flattened, if they are all whole numbers."""
        array = self.constant(value)
        if array is None or array.dtype.kind not in "iuf" or not np.isfinite(array).all():
            return None
        whole = tuple(int(number) for number in array.flat)
        return whole if np.array_equal(whole, array.ravel()) else None

    def integer_attribute(self, node: Any, name: str) -> int:
        """0 if the node lacks it."""
        return int(attribute(node, name, 0))

    def _origin(self, value: str) -> str:
        while (node := self.producer(value)) and node.op_type in CONVERSIONS:
            value = node.input[0]
        return value

    def _index(self, graph: onnx.GraphProto) -> None:
        self._constants.update(_constants(graph))
        nodes = flow.in_order(graph.node)
        for node in nodes:
            self._add(node)
        for node, body in ((each, body) for each in nodes for body in flow.bodies(each)):
            skipped = 2 if node.op_type == "Loop" else 0  # the trip count and the condition
            for outer, inner in list(zip(node.input, body.input, strict=False))[skipped:]:
                self._add(onnx.helper.make_node("BodyInput", [outer], [inner.name]))
            self._index(body)
            results = [value.name for value in body.output]
            carried = body.input[skipped : len(body.input) - attribute(node, "num_scan_inputs", 0)]
            for result, inner in zip(results[bool(skipped) :], carried, strict=False):
                self._carried_to.setdefault(result, []).append(inner.name)
            self._add(onnx.helper.make_node("BodyOutput", results, node.output or [""]))

    def _add(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        for slot, name in enumerate(node.input):
            self._readers.setdefault(name, []).append((node, slot))
        # A body may reuse an outer name. The first producer wins, so tracing back cannot loop.
        for name in node.output:
            if name and name not in self._readers:
                self.made_by.setdefault(name, node)


def read_graph(source: ModelSource, *, guards: bool = True) -> Graph | None:
    """A model's graph with its functions inlined, or None for an .ort or a damaged file.

    Each name in it is one value: where bodies reuse a name, the later values are renamed.
    Without `guards`, it is the graph of the runs that the model's guards let through.
    """
    try:
        model = read_structure(source)
    except NameEncodingError:
        raise
    except ModelError:
        return None
    with suppress(ModelError):  # the functions stay opaque, and the rest is still indexed
        model = inline(model)
        if not guards:
            remove_guards(model.graph)
    make_names_unique(model.graph)
    return Graph(model)


def make_names_unique(top: onnx.GraphProto) -> None:
    """Give each value of a body a name of its own, by adding underscores where one is taken.

    Exporters often name a branch's outputs as its If does, and the values of two branches alike.
    """
    if any(any(flow.bodies(node)) for node in top.node):
        _rename_apart(top, {}, set())


def _rename_apart(graph: onnx.GraphProto, outer: Mapping[str, str], taken: set[str]) -> None:
    names = dict(outer)
    for name in sorted(flow.defined_names(graph)):
        names[name] = name
        while names[name] in taken:
            names[name] += "_"
        taken.add(names[name])
    sparse = [each.values for each in graph.sparse_initializer]
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        if names.get(value.name, value.name) != value.name:
            value.name = names[value.name]
    for node in graph.node:
        for listed in (node.input, node.output):
            for slot, name in enumerate(listed):
                if names.get(name, name) != name:
                    listed[slot] = names[name]
        for body in flow.bodies(node):
            _rename_apart(body, names, taken)


def attribute(node: onnx.NodeProto, name: str, default: Any = None) -> Any:
    for each in node.attribute:
        if each.name == name:
            return onnx.helper.get_attribute_value(each)
    return default


def operand(node: onnx.NodeProto, slot: int) -> str:
    """The name of a node's input, or "" if it was left out."""
    return str(node.input[slot]) if slot < len(node.input) else ""


def _constants(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for tensor in graph.initializer:
        yield tensor.name, tensor
    for node in graph.node:
        if node.op_type == "Constant":
            with suppress(ValueError, LookupError):  # malformed, which the runtime will report
                if isinstance(value := constant_tensor(node), onnx.TensorProto):
                    yield node.output[0], value
