"""Interval arithmetic on the values that part of a tensor can hold.

A span that depends on a request's feeds keeps its recipe, so that each request can narrow it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ortkit.memory.dtypes import Array, DType
from ortkit.shapes.formula import Bounds

_ORDINARY = 8000  # below the weakest mask in common use, which is -10,000
_LARGEST_PLAIN_FACTOR = 100  # a larger one may turn a computed value into a mask
_LONGEST_RECIPE = 200
_LONGEST_RECIPE_INTO_A_LAYER = 6  # or each request would pay for going through the whole network
_ANY = (-math.inf, math.inf)


class Measurement(NamedTuple):
    """A measurement of one feed: all its values, the first along an axis, or an axis's size."""

    input: str
    of: Literal["values", "first", "size"]
    axis: int = 0

    def take(self, feeds: Mapping[str, Array]) -> Bounds:
        array = feeds[self.input]
        if self.of == "size":
            return array.shape[self.axis], array.shape[self.axis]
        if self.of == "first":
            array = array[(*[slice(None)] * self.axis, slice(1))]
        return extremes(array) if array.size else _ANY


def extremes(array: Array) -> Bounds:
    """The least and greatest of some numbers. Both are NaN if one is."""
    # This runs for each request, and on small arrays `min` costs several times what `argmin` does.
    return float(array.item(array.argmin())), float(array.item(array.argmax()))


@dataclass(frozen=True, eq=False)
class Span:
    """Values from `low` to `high`. Both are NaN if a value is known to be."""

    low: float = -math.inf
    high: float = math.inf
    near: Bounds | None = None
    """If set, each value is one within these bounds plus a layer's result of ordinary size."""
    recipe: Measurement | tuple[Callable[..., Span], tuple[Span, ...]] | None = None
    steps: int = 0
    """How long the recipe is."""
    is_position: bool = False
    """Whether each value is its own index."""

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    @property
    def centre(self) -> Bounds:
        return self.near or self.bounds

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    def lies_within(self, low: float, high: float) -> bool:
        """Whether it does, given that layers give results of ordinary size."""
        least, most = self.centre
        return (self.low >= low or least - _ORDINARY >= low) and (
            self.high <= high or most + _ORDINARY <= high
        )

    def readings(self) -> set[Measurement]:
        if self.recipe is None or isinstance(self.recipe, Measurement):
            return {self.recipe} if self.recipe else set()
        return set().union(*(each.readings() for each in self.recipe[1]))

    def narrowed(self, known: Known) -> Span:
        """Given a request's readings. Spans are added to `known`, as layers share most of them."""
        if self.recipe is None:
            return self
        if isinstance(self.recipe, Measurement):
            return known[self.recipe]
        if self not in known:
            function, operands = self.recipe
            known[self] = function(*(each.narrowed(known) for each in operands))
        return known[self]


Known: TypeAlias = dict[Measurement | Span, Span]

COMPUTED = Span(near=(0, 0))
"""What a layer gives."""
ZERO, NAN = Span(0, 0), Span(math.nan, math.nan)


def point(value: float) -> Span:
    return Span(value, value)


def span_of(array: Array | None) -> Span:
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return COMPUTED
    return Span(*extremes(array))


def derive(function: Callable[..., Span], *operands: Span) -> Span:
    """`function` of these spans, which is worked out again for a request if they depend on it."""
    result = function(*operands)
    steps = 1 + sum(each.steps for each in operands)
    is_open = result.low < result.high and steps <= _LONGEST_RECIPE
    if is_open and any(each.recipe for each in operands):
        return replace(result, recipe=(function, operands), steps=steps, is_position=False)
    return Span(result.low, result.high, result.near)


def either(*spans: Span) -> Span:
    distinct = list(dict.fromkeys(spans))
    return distinct[0] if len(distinct) == 1 else derive(_hull, *distinct)


def apply(op_type: str, *operands: Span, dtype: DType | None = None) -> Span:
    """The span of an elementwise operator's result, which has the type `dtype`."""
    if op_type == "Cast" and operands[0].is_position and dtype in (np.int32, np.int64):
        return operands[0]
    if op_type in _OF_A_DIFFERENCE and all(each.is_position for each in operands):
        operands = ZERO, ZERO
    return derive(partial(_result, op_type, dtype), *operands)


def through_layer(*operands: Span) -> Span:
    """What a layer gives: values of ordinary size, unless these operands are known to be large."""
    followed = (
        each if each.steps <= _LONGEST_RECIPE_INTO_A_LAYER else Span(*each.bounds, each.near)
        for each in operands
    )
    return derive(_of_unknown_function, *followed)


def _of_unknown_function(*operands: Span) -> Span:
    if any(each.has_nan for each in operands):
        return NAN
    ends = ([abs(end) for end in each.centre if math.isfinite(end)] for each in operands)
    size = math.prod(max([1, *each]) for each in ends) / _LARGEST_PLAIN_FACTOR
    return COMPUTED if size <= 1 else Span(near=(-size * _ORDINARY, size * _ORDINARY))


def _hull(*spans: Span) -> Span:
    if any(each.has_nan for each in spans):
        return NAN
    near = None
    if any(each.near for each in spans):
        near = min(each.centre[0] for each in spans), max(each.centre[1] for each in spans)
    return Span(min(each.low for each in spans), max(each.high for each in spans), near)


def _result(op_type: str, dtype: DType | None, *operands: Span) -> Span:
    if op_type == "Where":
        condition, yes, no = operands
        return yes if condition.low > 0 else no if condition.high == 0 else _hull(yes, no)
    is_flag = dtype is not None and dtype.kind == "b"
    if any(each.has_nan for each in operands):
        return Span(0, 1) if is_flag else NAN
    if op_type in KEEP_ZERO and operands[0].is_zero and len(operands) == 1:
        return ZERO
    if (function := _FUNCTIONS.get(op_type)) is None:
        return Span(0, 1) if is_flag else _of_unknown_function(_hull(*operands))
    with np.errstate(all="ignore"):
        low, high = _as_type(function(*(each.bounds for each in operands)), dtype)
        if math.isnan(low) or math.isnan(high):
            is_exact = all(each.low == each.high for each in operands)
            return NAN if is_exact else Span()
        is_assumed = any(each.near for each in operands) and high - low > _ORDINARY
        return Span(low, high, _near(op_type, operands) if is_assumed else None)


def _near(op_type: str, operands: tuple[Span, ...]) -> Bounds | None:
    centres = [each.centre for each in operands]
    is_plain = [max(map(abs, each)) <= _LARGEST_PLAIN_FACTOR for each in centres]
    if op_type == "Mul":
        is_linear = all(is_plain[1 - index] for index in (0, 1) if operands[index].near)
    elif op_type == "Div" and not operands[1].near:
        if not min(map(abs, centres[1])) * _LARGEST_PLAIN_FACTOR >= 1:
            return None
        is_linear = True
    else:
        is_linear = op_type in ("Add", "Sum", "Sub", "Neg", "Max", "Min", "Cast")
    return _FUNCTIONS[op_type](*centres) if is_linear else (0, 0) if all(is_plain) else None


def _as_type(bounds: Bounds, dtype: DType | None) -> Bounds:
    low, high = bounds
    if dtype is None:
        return bounds
    if dtype.kind == "b":
        return float(low > 0 or high < 0), float(not low == high == 0)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        may_be_endless = dtype.kind == "i" and dtype.itemsize >= 4 and low < high
        fit = (limits.min <= b <= limits.max or (may_be_endless and math.isinf(b)) for b in bounds)
        return (float(np.trunc(low)), float(np.trunc(high))) if all(fit) else _ANY
    if dtype.kind != "f" and dtype.name != "bfloat16":
        return _ANY
    low, high = np.array(bounds).astype(dtype).astype(float).tolist()
    return low, high


def _add(a: Bounds, b: Bounds) -> Bounds:
    # An infinite end of a range stands for no limit, and an infinite point for infinity itself.
    for one, other in ((a, b), (b, a)):
        if one[0] == one[1] and math.isinf(one[0]) and other[0] < other[1]:
            return one
    return a[0] + b[0], a[1] + b[1]


def _negate(a: Bounds) -> Bounds:
    return -a[1], -a[0]


def _multiply(a: Bounds, b: Bounds) -> Bounds:
    if a[0] == a[1] and b[0] == b[1]:
        return a[0] * b[0], a[0] * b[0]
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return min(corners), max(corners)


def _divide(a: Bounds, b: Bounds) -> Bounds:
    if b[0] == b[1]:
        ends = np.divide(a, b[0])
        return float(ends.min()), float(ends.max())
    if a == (0, 0):  # 0/0 would be NaN, which a pool looks for in the outputs
        return a
    return _ANY if b[0] <= 0 <= b[1] else _multiply(a, (1 / b[1], 1 / b[0]))


def _power(a: Bounds, b: Bounds) -> Bounds:
    if a[0] == a[1] and b[0] == b[1]:
        return float(np.power(a[0], b[0], dtype=float)), float(np.power(a[0], b[0], dtype=float))
    return (0, math.inf) if b == (2, 2) else _ANY


def _less(a: Bounds, b: Bounds) -> Bounds:
    return float(a[1] < b[0]), float(a[0] < b[1])


def _equal(a: Bounds, b: Bounds) -> Bounds:
    is_exact = abs(a[0]) < 2**53  # larger integers share a float with their neighbours
    return float(is_exact and a[0] == a[1] == b[0] == b[1]), float(a[0] <= b[1] and b[0] <= a[1])


def _not(a: Bounds) -> Bounds:
    return 1 - a[1], 1 - a[0]


def _wave(function: Callable[..., Any], a: Bounds) -> Bounds:
    return (float(function(a[0])),) * 2 if a[0] == a[1] else (-1, 1)


def _rising(function: Callable[..., Any]) -> Callable[..., Bounds]:
    def of_ends(*operands: Bounds) -> Bounds:
        low, high = (float(function(*ends)) for ends in zip(*operands, strict=True))
        return low, high

    return of_ends


_least, _most = _rising(lambda *ends: min(ends)), _rising(lambda *ends: max(ends))
_FUNCTIONS: dict[str, Callable[..., Bounds]] = {
    "Abs": lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    "Add": _add,
    "And": _least,
    "Cast": lambda a: a,
    "Ceil": _rising(np.ceil),
    "Cos": partial(_wave, np.cos),
    "Div": _divide,
    "Equal": _equal,
    "Erf": _rising(math.erf),
    "Exp": _rising(np.exp),
    "Floor": _rising(np.floor),
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _not(_less(a, b)),
    "IsNaN": lambda a: (0, float(a[0] < a[1])),
    "Less": _less,
    "LessOrEqual": lambda a, b: _not(_less(b, a)),
    "Log": _rising(np.log),
    "Max": _most,
    "Min": _least,
    "Mul": _multiply,
    "Neg": _negate,
    "Not": _not,
    "Or": _most,
    "Pow": _power,
    "Reciprocal": partial(_divide, (1, 1)),
    "Relu": partial(_most, (0, 0)),
    "Sigmoid": _rising(lambda x: 1 / (1 + np.exp(-x))),
    "Sign": _rising(np.sign),
    "Sin": partial(_wave, np.sin),
    "Sqrt": lambda a: _rising(np.sqrt)((min(max(a[0], 0), a[1]), a[1])),
    "Sub": lambda a, b: _add(a, _negate(b)),
    "Sum": lambda *operands: reduce(_add, operands),
    "Tanh": _rising(math.tanh),
}
_OF_A_DIFFERENCE = {"Sub", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_KEEP_ZERO = """Asin Asinh Atan Atanh Celu Elu FastGelu Gelu HardSwish LeakyRelu Mish QuickGelu
    Round Selu Sinh Softsign Swish Tan"""
KEEP_ZERO = frozenset(_KEEP_ZERO.split())
KNOWN_OPERATORS = frozenset({*_FUNCTIONS, *KEEP_ZERO, "Where"})
