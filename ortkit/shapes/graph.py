"""Inferring the shapes of a whole model, without loading its weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from ortkit._util.text import printable
from ortkit.errors import ModelError
from ortkit.model.flow import all_nodes, bodies
from ortkit.model.skim import MOST_VALUES_KEPT, skim_model
from ortkit.model.source import ModelSource
from ortkit.model.wire import MalformedError
from ortkit.shapes.formula import is_known
from ortkit.shapes.functions import opsets_of
from ortkit.shapes.inputs import InputShapes, input_values
from ortkit.shapes.operators import Operators, plain_domain
from ortkit.shapes.results import Edge, Shapes
from ortkit.shapes.value import Value
from ortkit.shapes.walk import Pass, Scope

_OVERRIDABLE_SINCE = 4  # the IR version from which an initializer listed as an input can be fed
_VISITS_PER_NODE = 500  # functions are visited at each call, and loops until their shapes settle
_SPARE_VISITS = 10_000


class ShapeGraph:
    """A model, read once, whose shapes can be inferred for any number of input sizes."""

    def __init__(self, source: ModelSource, operators: Operators) -> None:
        self._model = model = _read(source)
        self._operators = operators
        self._functions = {
            (plain_domain(each.domain), each.name, each.overload): each for each in model.functions
        }
        self._defaults = {each.name for each in model.graph.initializer}
        self._inputs = {
            each.name: each.type
            for each in model.graph.input
            if model.ir_version >= _OVERRIDABLE_SINCE or each.name not in self._defaults
        }
        nodes = [node for top in (model.graph, *model.functions) for node in all_nodes(top.node)]
        self._most_visits = _VISITS_PER_NODE * len(nodes) + _SPARE_VISITS
        if source.path:
            _load_small_tensors(model.graph, nodes, source.path.parent)

    def infer(
        self,
        inputs: InputShapes | None = None,
        dims: Mapping[str, int] | None = None,
        *,
        strict: bool = True,
    ) -> Shapes:
        """Unless `strict`, a shape function that fails is a stop and not an error."""
        graph = self._model.graph
        start = input_values(
            self._inputs, {} if inputs is None else inputs, {} if dims is None else dims
        )
        without_rank = frozenset(name for name, value in start.items() if value.lacks_rank)
        shared = Pass(self._operators, self._functions, strict, self._most_visits, without_rank)
        scope = Scope(shared, opsets_of(self._model.opset_import))
        scope.walk(graph, start)
        outputs = tuple(each.name for each in graph.output)
        values = {**dict.fromkeys(outputs, Value()), **shared.inner_values, **scope.values}
        return Shapes(
            {name: _reported(value) for name, value in values.items()},
            inputs=tuple(name for name in self._inputs if name not in self._defaults),
            outputs=outputs,
            stops=tuple(shared.stops.values()),
            value_dependent=frozenset(name for name, value in values.items() if value.varies),
        )


def infer(
    source: ModelSource,
    operators: Operators,
    inputs: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    strict: bool = True,
) -> Shapes:
    return ShapeGraph(source, operators).infer(inputs, dims, strict=strict)


def _read(source: ModelSource) -> onnx.ModelProto:
    label = printable(source.label)
    if source.is_ort_format:
        raise ModelError(f"{label} is in ORT format. Infer shapes from the original .onnx file.")
    try:
        model = skim_model(source)
    except (DecodeError, MalformedError, RecursionError) as error:
        raise ModelError(
            f"{label} cannot be read: it is damaged, is not an ONNX model, or nests its bodies "
            "deeper than protobuf allows, which is about 30 levels."
        ) from error
    if not model.HasField("graph"):
        raise ModelError(f"{label} holds no graph, so it is not an ONNX model.")
    return model


def _load_small_tensors(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], folder: Path) -> None:
    """Some exporters put even axes and shapes in the file of weights."""
    graphs = [graph, *(body for node in nodes for body in bodies(node))]
    tensors = [tensor for each in graphs for tensor in each.initializer]
    tensors += [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    for tensor in tensors:
        # Without a length, onnx would read to the end of the file.
        length = next((each.value for each in tensor.external_data if each.key == "length"), "")
        if length.isdecimal() and max(math.prod(tensor.dims), int(length) / 8) <= MOST_VALUES_KEPT:
            with contextlib.suppress(OSError, ValueError, onnx.checker.ValidationError):
                onnx.external_data_helper.load_external_data_for_tensor(tensor, str(folder))
                tensor.data_location = onnx.TensorProto.DEFAULT


def _reported(value: Value) -> Edge:
    edge = value.edge()
    if value.shape is None:
        return edge
    return replace(edge, shape=tuple(dim if is_known(dim) else None for dim in value.shape))
