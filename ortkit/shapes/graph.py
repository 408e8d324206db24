"""Inferring the shapes of a whole model, without loading its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx

from ortkit.model import flow
from ortkit.model.functions import Functions
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.shapes.formula import is_known
from ortkit.shapes.inputs import InputShapes, input_values
from ortkit.shapes.operators import Operators
from ortkit.shapes.results import Edge, Shapes
from ortkit.shapes.value import Value
from ortkit.shapes.walk import Pass, Scope

_OVERRIDABLE_SINCE = 4  # the IR version from which an initializer listed as an input can be fed
_VISITS_PER_NODE = 500  # functions are visited at each call, and loops until their shapes settle
_SPARE_VISITS = 10_000


def infer(
    model: ModelSource | onnx.ModelProto,
    operators: Operators,
    inputs: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    strict: bool = True,
    fixed_weights: bool = False,
) -> Shapes:
    """Infer the shape of every value. A ModelProto must come from `read_structure`.

    Without `strict`, a shape function that fails is a stop and not an error. With
    `fixed_weights`, an initializer is a constant even if a feed could replace it.
    """
    shapes, _ = infer_values(
        model, operators, inputs, dims, strict=strict, fixed_weights=fixed_weights
    )
    return shapes


def infer_values(
    model: ModelSource | onnx.ModelProto,
    operators: Operators,
    inputs: InputShapes | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    strict: bool = True,
    fixed_weights: bool = False,
) -> tuple[Shapes, Mapping[str, Value]]:
    """What `infer` gives, and the values behind it, which also have the contents of shapes."""
    model = read_structure(model) if isinstance(model, ModelSource) else model
    graph = model.graph
    weights = {each.name for each in graph.initializer}
    can_override = model.ir_version >= _OVERRIDABLE_SINCE and not fixed_weights
    fed = {each.name: each.type for each in graph.input if can_override or each.name not in weights}
    start = input_values(fed, {} if inputs is None else inputs, {} if dims is None else dims)
    without_rank = frozenset(name for name, value in start.items() if value.lacks_rank)
    most_visits = _VISITS_PER_NODE * sum(1 for _ in flow.model_nodes(model)) + _SPARE_VISITS
    shared = Pass(operators, Functions(model), strict, most_visits, without_rank)
    scope = Scope(shared, flow.opset_versions(model))
    scope.walk(graph, start)
    outputs = tuple(each.name for each in graph.output)
    values = {**dict.fromkeys(outputs, Value()), **shared.inner_values, **scope.values}
    shapes = Shapes(
        {name: _reported(value) for name, value in values.items()},
        inputs=tuple(name for name in fed if name not in weights),
        outputs=outputs,
        stops=tuple(shared.stops.values()),
        value_dependent=frozenset(name for name, value in values.items() if value.varies),
        fed=frozenset(name for name, value in values.items() if value.is_fed),
    )
    return shapes, values


def _reported(value: Value) -> Edge:
    edge = value.edge()
    if value.shape is None or value.is_exact:
        return edge
    return replace(edge, shape=tuple(dim if is_known(dim) else None for dim in value.shape))
