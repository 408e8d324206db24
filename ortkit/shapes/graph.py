"""Inferring the shapes of a whole model, without loading its weights."""

from __future__ import annotations

import numbers
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

import onnx
from onnx.helper import make_tensor_type_proto

from ortkit._util.text import format_shape, suggest
from ortkit.errors import InputError, OrtkitError
from ortkit.memory.spec import shapes_conflict
from ortkit.model import flow
from ortkit.model.functions import Functions
from ortkit.model.names import without_placeholder
from ortkit.model.reading import read_structure
from ortkit.model.source import ModelSource
from ortkit.shapes.formula import Dim, Formula, as_dim, is_known, substitute, symbol
from ortkit.shapes.operators import Operators
from ortkit.shapes.protos import declared_dims
from ortkit.shapes.results import Edge, Shapes
from ortkit.shapes.value import Value, tensor, typed
from ortkit.shapes.walk import Pass, Scope

_OVERRIDABLE_SINCE = 4  # the IR version from which an initializer listed as an input can be fed
_VISITS_PER_NODE = 500  # functions are visited at each call, and loops until their shapes settle
_SPARE_VISITS = 10_000
InputShapes: TypeAlias = "Mapping[str, Sequence[int | str | Formula | None]]"
_Declared: TypeAlias = "tuple[int | str | None, ...] | None"
_Given: TypeAlias = "list[Dim | None]"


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
    model = read_structure(model) if isinstance(model, ModelSource) else model
    fed = _fed(model, fixed_weights)
    start = input_values(fed, {} if inputs is None else inputs, {} if dims is None else dims)
    return _infer(model, operators, start, strict)[0]


def infer_if_possible(
    model: onnx.ModelProto, operators: Operators, inputs: InputShapes, fixed_weights: bool = True
) -> tuple[Shapes, Mapping[str, Value]]:
    """The shapes, and the values behind them, which have contents too. Empty if that fails."""
    with suppress(OrtkitError):
        return _infer(model, operators, input_values(_fed(model, fixed_weights), inputs, {}), False)
    return Shapes({}, (), (), (), frozenset()), {}


def infer_as_given(
    model: onnx.ModelProto, operators: Operators, inputs: InputShapes
) -> Mapping[str, Edge]:
    """As `infer_if_possible`, but `inputs` replace the shapes and defaults that the model gives."""
    elements = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    given = {name: shape for name, shape in inputs.items() if elements.get(name)}  # the tensors
    fed = {name: make_tensor_type_proto(elements[name], None) for name in given}
    with suppress(OrtkitError):
        return _infer(model, operators, input_values(_fed(model, True) | fed, given, {}), False)[0]
    return {}


def _fed(model: onnx.ModelProto, fixed_weights: bool) -> dict[str, onnx.TypeProto]:
    """The types of the inputs that are not taken for constants."""
    weights = {each.name for each in model.graph.initializer}
    can_override = model.ir_version >= _OVERRIDABLE_SINCE and not fixed_weights
    return {v.name: v.type for v in model.graph.input if can_override or v.name not in weights}


def _infer(
    model: onnx.ModelProto, operators: Operators, start: Mapping[str, Value], strict: bool
) -> tuple[Shapes, Mapping[str, Value]]:
    graph = model.graph
    weights = {each.name for each in graph.initializer}
    without_rank = frozenset(name for name, value in start.items() if value.lacks_rank)
    most_visits = _VISITS_PER_NODE * sum(1 for _ in flow.model_nodes(model)) + _SPARE_VISITS
    shared = Pass(operators, Functions(model), strict, most_visits, without_rank)
    scope = Scope(shared, flow.opset_versions(model))
    scope.walk(graph, start)
    outputs = tuple(each.name for each in graph.output)
    values = {**dict.fromkeys(outputs, Value()), **shared.inner_values, **scope.values}
    shapes = Shapes(
        {name: _reported(value) for name, value in values.items()},
        inputs=tuple(name for name in start if name not in weights),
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


def input_values(
    declared: Mapping[str, onnx.TypeProto], inputs: InputShapes, dims: Mapping[str, int]
) -> dict[str, Value]:
    """Dims of one name are taken to be equal, unless `inputs` gives them different sizes."""
    for argument, mapping in (("inputs", inputs), ("dims", dims)):
        if not isinstance(mapping, Mapping):
            raise InputError(f"{argument} is a mapping by name, not {type(mapping).__name__}.")
    shapes = {name: _declared_shape(each, dims) for name, each in declared.items()}
    given = {name: _checked(name, shape, declared) for name, shape in inputs.items()}
    names = {dim for shape in (*shapes.values(), *inputs.values()) for dim in _names_in(shape)}
    fixed = {name: _checked_size(name, size, names) for name, size in dims.items()}
    given = {name: [_fixed(dim, fixed) for dim in shape] for name, shape in given.items()}
    for name, shape in given.items():
        _check_fit(name, shape, shapes[name], fixed)
    sizes = {**{name: symbol(name) for name in names}, **_sizes_given(shapes, given), **fixed}
    return {
        name: replace(_value(each, shapes[name], given.get(name), sizes), is_fed=True)
        for name, each in declared.items()
    }


def _declared_shape(declared: onnx.TypeProto, sized: Container[object]) -> _Declared:
    """A placeholder such as "dynamic" counts as a name only if the caller gives it a size."""
    dims = declared_dims(declared.tensor_type)
    return dims and tuple(dim if dim and dim in sized else without_placeholder(dim) for dim in dims)


def _names_in(shape: Iterable[object] | None) -> list[str]:
    return [] if shape is None else [dim for dim in shape if isinstance(dim, str)]


def _checked(name: str, shape: object, declared: Mapping[str, onnx.TypeProto]) -> _Given:
    if name not in declared:
        raise InputError(f"The model has no input {name!r}. {suggest(name, declared)}")
    if not declared[name].HasField("tensor_type"):
        raise InputError(f"Input {name!r} is not a tensor, so it has no shape to give.")
    if not isinstance(shape, tuple | list) or not all(map(_is_dim, shape)):
        shown = repr(shape) if isinstance(shape, tuple | list) else type(shape).__name__
        raise InputError(
            f"The shape of input {name!r} is a tuple of sizes, names and None, not {shown}."
        )
    return [d if d is None else symbol(d) if isinstance(d, str) else as_dim(d) for d in shape]


def _is_dim(dim: object) -> bool:
    return dim is None or (isinstance(dim, str | Formula) and dim != "") or _is_size(dim)


def _is_size(size: object) -> bool:
    is_whole = isinstance(size, numbers.Integral) and not isinstance(size, bool)
    return is_whole and 0 <= int(as_dim(size)) < 2**63


def _checked_size(name: str, size: int, names: set[str]) -> int:
    if name not in names:
        raise InputError(f"No input has a dim named {name!r}. {suggest(name, sorted(names))}")
    if not _is_size(size):
        raise InputError(f"The size of dim {name!r} is a whole number from 0 up, not {size!r}.")
    return int(size)


def _fixed(dim: Dim | None, fixed: Mapping[str, int]) -> Dim | None:
    return None if dim is None else substitute(dim, fixed)


def _check_fit(name: str, given: _Given, declared: _Declared, fixed: Mapping[str, int]) -> None:
    if declared is None:
        return
    wanted = [fixed.get(dim, dim) if isinstance(dim, str) else dim for dim in declared]
    if shapes_conflict(given, wanted):
        shown = format_shape(None if dim is None else str(dim) for dim in given)
        raise InputError(f"Input {name!r} has the shape {format_shape(wanted)}, not {shown}.")


def _sizes_given(
    shapes: Mapping[str, _Declared], given: Mapping[str, _Given]
) -> dict[str, Dim | None]:
    """The size that `given` implies for each named dim, or None where it implies several."""
    sizes: dict[str, Dim | None] = {}
    for name, shape in given.items():
        for dim, size in zip(shapes[name] or (), shape, strict=False):
            if isinstance(dim, str) and size is not None:
                sizes[dim] = size if sizes.get(dim, size) == size else None
    return sizes


def _value(
    declared: onnx.TypeProto,
    shape: _Declared,
    given: _Given | None,
    sizes: Mapping[str, Dim | None],
) -> Value:
    if not declared.HasField("tensor_type"):
        return typed(declared)
    if shape is None:
        return tensor(declared.tensor_type.elem_type, given)
    dims: _Given = [sizes[dim] if isinstance(dim, str) else dim for dim in shape]
    for axis, size in enumerate(given or ()):
        if size is not None and (isinstance(size, int) or not isinstance(dims[axis], int)):
            dims[axis] = size
    return tensor(declared.tensor_type.elem_type, dims)
