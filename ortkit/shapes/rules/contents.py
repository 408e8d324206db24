"""Following the contents of the small tensors with which a graph computes its own shapes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from ortkit import ops
from ortkit.memory.dtypes import Array, DType
from ortkit.ops import Trait
from ortkit.shapes.algebra import at_most, is_equal, is_less, maximum, minimum
from ortkit.shapes.formula import Dim, Formula, UndecidedError, product
from ortkit.shapes.protos import dtype_of
from ortkit.shapes.rules.call import Call
from ortkit.shapes.rules.slicing import cuts, span
from ortkit.shapes.value import Value, is_short

_MOST_FOLLOWED = 64
_Rule: TypeAlias = Callable[[Call, tuple[int, ...]], Any]
"""Gives the items of output 0, whose shape it is told."""


def with_contents(op_type: str, call: Call, outputs: list[Value]) -> list[Value]:
    """`outputs`, with whatever can be worked out about their contents."""
    if op_type == "Identity":
        return [call.input(0)]
    if op_type not in _RULES and op_type != "Split":
        return outputs
    try:
        with np.errstate(all="ignore"):
            if op_type == "Split":
                return _split(call, outputs)
            return [_holding(outputs[0], _RULES[op_type](call, _followed_shape(outputs[0])))]
    except (UndecidedError, ArithmeticError, LookupError, TypeError, ValueError):
        return outputs  # not known, or the run itself would fail


def _followed_shape(value: Value) -> tuple[int, ...]:
    shape = tuple(dim for dim in value.shape or () if isinstance(dim, int))
    if shape != value.shape or math.prod(shape) > _MOST_FOLLOWED:
        raise UndecidedError("it is too large to follow")
    return shape


def _holding(value: Value, items: Any) -> Value:
    array = np.array(items, object).reshape(_followed_shape(value))
    dtype = dtype_of(value.element)
    if dtype is None or dtype.kind not in "biuf" or (dtype.kind == "f" and dtype.itemsize < 4):
        return value  # providers differ in how they round the narrow floats
    if not any(item is None or isinstance(item, Formula) for item in array.flat):
        is_exact = dtype.kind in "bf" or all(_fits(item, dtype) for item in array.flat)
        return replace(value, contents=array.astype(dtype)) if is_exact else value
    if dtype.name not in ("bool", "int32", "int64"):
        return value
    return replace(value, contents=_each(lambda item: item if _fits(item, dtype) else None, array))


def _fits(item: Dim, dtype: DType) -> bool:
    if isinstance(item, Formula):
        return is_short(item)
    return dtype.kind == "b" or np.iinfo(dtype).min <= item <= np.iinfo(dtype).max


def _each(function: Callable[..., Any], *arrays: Array) -> Array:
    """`function` item by item, with broadcasting. What is unknown stays unknown."""

    def apply(*items: Any) -> Any:
        return None if any(item is None for item in items) else function(*items)

    return np.array(np.frompyfunc(apply, len(arrays), 1)(*arrays), object)


def _elementwise(function: Callable[..., Any], call: Call, _: object) -> Array:
    if call.get("broadcast"):
        raise UndecidedError("it broadcasts as only the oldest opsets do")
    return _each(function, *map(call.items, range(len(call.inputs))))


def _quotient(call: Call, shape: object) -> Array:
    def divide(top: Any, bottom: Any) -> Any:
        if isinstance(top, float):
            return top / bottom
        if isinstance(top, int) and isinstance(bottom, int):  # rounds towards zero
            return math.trunc(Fraction(top, bottom))
        return top // bottom if call.is_size(top) and call.is_size(bottom) else None

    return _elementwise(divide, call, shape)


def _remainder(call: Call, shape: object) -> Array:
    if call.get("fmod"):
        raise UndecidedError("it takes the sign of the dividend")
    return _elementwise(operator.mod, call, shape)


def _symbolic(on_dims: Callable[..., Any], on_floats: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *items: (on_floats if isinstance(items[0], float) else on_dims)(*items)


def _absolute(dim: Dim) -> Dim:
    return maximum(dim, -dim)


def _cast(call: Call, _: object) -> Array:
    return _each(partial(_converted, dtype_of(call.get("to"))), call.items(0))


def _cast_like(call: Call, _: object) -> Array:
    return _each(partial(_converted, dtype_of(call.input(1).element)), call.items(0))


def _converted(dtype: DType | None, item: Any) -> Any:
    if dtype is None or not isinstance(item, int | float | Formula):
        return None
    if isinstance(item, Formula):
        return item if dtype.kind == "i" else (dtype.kind == "b" and at_most(1, item)) or None
    return {"b": bool, "f": float}.get(dtype.kind, int)(item)


def _where(call: Call, _: object) -> Any:
    def choose(condition: Any, yes: Any, no: Any) -> Any:
        return (yes if yes == no else None) if condition is None else yes if condition else no

    return np.frompyfunc(choose, 3, 1)(*map(call.items, range(3)))


def _equal(call: Call, shape: object) -> Array:
    def compare(left: Any, right: Any) -> bool | None:
        if not isinstance(left, Formula) and not isinstance(right, Formula):
            return bool(left == right)
        if any(a == -1 and call.is_size(b) for a, b in ((left, right), (right, left))):
            return False
        return is_equal(left, right)

    return _elementwise(compare, call, shape)


def _gather(call: Call, _: object) -> Any:
    return np.take(call.items(0), np.array(call.numbers(1), np.int64), call.axis(0))


def _slice(call: Call, _: object) -> Array:
    items = call.items(0)
    for cut in cuts(call):
        match span(call, cut), cut.step:
            case (int(start), int(count)), int(step):
                items = items.take([start + step * index for index in range(count)], cut.axis)
            case _:
                raise UndecidedError("its bounds are not known")
    return items


def _split(call: Call, outputs: list[Value]) -> list[Value]:
    axis = call.axis(0)
    ends = np.cumsum([_followed_shape(output)[axis] for output in outputs])
    parts = np.split(call.items(0), ends[:-1], axis)
    return [_holding(*each) for each in zip(outputs, parts, strict=True)]


def _range(call: Call, shape: tuple[int, ...]) -> list[Any]:
    start, step = call.items(0).item(), call.items(2).item()
    if not isinstance(start, int | Formula) or step is None:
        raise UndecidedError("its items are not known exactly")
    return [start + step * index for index in range(shape[0])]


def _reduction(function: Callable[[Any, Any], Any], call: Call, shape: tuple[int, ...]) -> Any:
    items = list(call.items(0).flat)
    if math.prod(shape) != 1 or not items or not all(isinstance(i, int | Formula) for i in items):
        raise UndecidedError("only whole numbers are followed, and only into one number")
    return reduce(function, items)


def _rearranged(call: Call, _: object) -> Array:
    return call.items(0)


_less = _symbolic(is_less, operator.lt)
_less_or_equal = _symbolic(lambda left, right: is_less(left, right + 1), operator.le)
_ITEM_BY_ITEM: dict[str, Callable[..., Any]] = {
    "Abs": _symbolic(_absolute, abs),
    "Add": operator.add,
    "And": operator.and_,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Greater": lambda left, right: _less(right, left),
    "GreaterOrEqual": lambda left, right: _less_or_equal(right, left),
    "Less": _less,
    "LessOrEqual": _less_or_equal,
    "Max": _symbolic(maximum, lambda *items: np.max(items)),
    "Min": _symbolic(minimum, lambda *items: np.min(items)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Or": operator.or_,
    "Sqrt": np.sqrt,
    "Sub": operator.sub,
}
_RULES: dict[str, _Rule] = {
    **{name: partial(_elementwise, function) for name, function in _ITEM_BY_ITEM.items()},
    **dict.fromkeys(ops.names(Trait.RESHAPES), _rearranged),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": lambda call, _: np.concatenate(
        [call.items(index) for index in range(len(call.inputs))], call.axis(1)
    ),
    "ConstantOfShape": lambda call, shape: np.full(shape, np.ravel(call.get("value", 0.0))[0]),
    "Div": _quotient,
    "Equal": _equal,
    "Expand": lambda call, shape: np.broadcast_to(call.items(0), shape),
    "Gather": _gather,
    "Mod": _remainder,
    "Range": _range,
    "ReduceMax": partial(_reduction, maximum),
    "ReduceMin": partial(_reduction, minimum),
    "ReduceProd": partial(_reduction, operator.mul),
    "ReduceSum": partial(_reduction, operator.add),
    "Shape": lambda call, _: call.shape()[call.get("start") : call.get("end")],
    "Size": lambda call, _: product(call.shape()),
    "Slice": _slice,
    "Transpose": lambda call, _: call.items(0).transpose(call.get("perm")),
    "Where": _where,
}
