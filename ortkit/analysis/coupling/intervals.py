"""Interval arithmetic on the values that part of a tensor can hold.

An interval that depends on a request's feeds keeps its recipe, so that each request can narrow it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ortkit import ops
from ortkit.memory.dtypes import Array, DType
from ortkit.ops import Trait
from ortkit.shapes.formula import Bounds

LARGEST = 1e36
"""What no computed value is taken to exceed, as it would be about to overflow float32."""
_LONGEST_RECIPE = 200
_LONGEST_RECIPE_INTO_A_LAYER = 40  # or each request would pay for going through the whole network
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
class Interval:
    """Values from `low` to `high`. Both are NaN if a value is known to be."""

    low: float = -math.inf
    high: float = math.inf
    is_assumed: bool = False
    """Whether its bounds come only from the assumption that no value exceeds LARGEST."""
    recipe: Measurement | tuple[Callable[..., Interval], tuple[Interval, ...]] | None = None
    steps: int = 0
    """How long the recipe is."""
    is_position: bool = False
    """Whether each value is its own index."""

    @property
    def bounds(self) -> Bounds:
        return self.low, self.high

    @property
    def size(self) -> float:
        """The largest absolute value."""
        return max(-self.low, self.high)

    @property
    def is_zero(self) -> bool:
        return self.low == self.high == 0

    @property
    def has_nan(self) -> bool:
        return math.isnan(self.low)

    def lies_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def readings(self) -> set[Measurement]:
        if self.recipe is None or isinstance(self.recipe, Measurement):
            return {self.recipe} if self.recipe else set()
        return set().union(*(each.readings() for each in self.recipe[1]))

    def narrowed(self, known: Known) -> Interval:
        """Given the measurements of a request. `known` keeps the results, which layers share."""
        if self.recipe is None:
            return self
        if isinstance(self.recipe, Measurement):
            return known[self.recipe]
        if self not in known:
            function, operands = self.recipe
            known[self] = function(*(each.narrowed(known) for each in operands))
        return known[self]


Known: TypeAlias = dict[Measurement | Interval, Interval]

COMPUTED = Interval(-LARGEST, LARGEST, is_assumed=True)
"""What a layer gives, where nothing more is known."""
ZERO, NAN = Interval(0, 0), Interval(math.nan, math.nan)


def point(value: float) -> Interval:
    return Interval(value, value)


def interval_of(array: Array | None) -> Interval:
    if array is None or not array.size or array.dtype.kind not in "biuf":
        return COMPUTED
    return Interval(*extremes(array))


def derive(function: Callable[..., Interval], *operands: Interval) -> Interval:
    """`function` of these intervals. If they depend on a request, it is redone for each one."""
    result = function(*operands)
    steps = 1 + sum(each.steps for each in operands)
    is_open = result.low < result.high and steps <= _LONGEST_RECIPE
    if is_open and any(each.recipe for each in operands):
        return replace(result, recipe=(function, operands), steps=steps, is_position=False)
    return Interval(result.low, result.high, result.is_assumed)


def either(*intervals: Interval) -> Interval:
    distinct = list(dict.fromkeys(intervals))
    return distinct[0] if len(distinct) == 1 else derive(_hull, *distinct)


def apply(op_type: str, *operands: Interval, dtype: DType | None = None) -> Interval:
    """The interval of an elementwise operator's result, which has the type `dtype`."""
    if op_type == "Cast" and operands[0].is_position and dtype in (np.int32, np.int64):
        return operands[0]
    if op_type in _OF_A_DIFFERENCE and all(each.is_position for each in operands):
        operands = ZERO, ZERO
    return derive(partial(_result, op_type, dtype), *operands)


def through_layer(*factors: Interval) -> Interval:
    """Values of either sign, no larger than the product of the sizes of these."""
    followed = (
        each if each.steps <= _LONGEST_RECIPE_INTO_A_LAYER else settled(each) for each in factors
    )
    return derive(_within_product, *followed)


def capped(interval: Interval, size: float) -> Interval:
    """`interval`, or else the values up to `size` if that says more."""
    return Interval(-size, size) if size < interval.size else interval


def settled(interval: Interval) -> Interval:
    """The same bounds, for every request."""
    return Interval(interval.low, interval.high, interval.is_assumed)


def _within_product(*factors: Interval) -> Interval:
    if any(each.has_nan for each in factors):
        return NAN
    size = math.prod(each.size for each in factors)
    if size <= LARGEST and not any(each.is_assumed for each in factors):
        return Interval(-size, size)
    # A mask that goes through a layer is no computed value, and may well stay as large as it was.
    ends = (abs(end) for each in factors for end in each.bounds if math.isfinite(end))
    return Interval() if max(ends, default=0) > LARGEST else COMPUTED


def _hull(*intervals: Interval) -> Interval:
    if any(each.has_nan for each in intervals):
        return NAN
    low, high = min(each.low for each in intervals), max(each.high for each in intervals)
    return Interval(low, high, any(each.is_assumed for each in intervals))


def _result(op_type: str, dtype: DType | None, *operands: Interval) -> Interval:
    if op_type == "Where":
        condition, yes, no = operands
        return yes if condition.low > 0 else no if condition.high == 0 else _hull(yes, no)
    is_flag = dtype is not None and dtype.kind == "b"
    if any(each.has_nan for each in operands):
        return Interval(0, 1) if is_flag else NAN
    if op_type in _KEEP_ZERO and operands[0].is_zero and len(operands) == 1:
        return ZERO
    if (function := _FUNCTIONS.get(op_type)) is None:
        return Interval(0, 1) if is_flag else _within_product(_hull(*operands), COMPUTED)
    with np.errstate(all="ignore"):
        low, high = _as_type(function(*(each.bounds for each in operands)), dtype)
        if math.isnan(low) or math.isnan(high):
            is_exact = all(each.low == each.high for each in operands)
            if is_exact:
                return NAN
            low, high = _ANY
    if any(each.is_assumed for each in operands) and max(each.size for each in operands) <= LARGEST:
        low, high = (min(max(end, -LARGEST), LARGEST) for end in (low, high))
        return Interval(low, high, is_assumed=high - low > math.sqrt(LARGEST))
    return Interval(low, high)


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


def _no_larger(*operands: Bounds) -> Bounds:
    size = sum(max(-low, high) for low, high in operands)
    return -size, size


def _rising(function: Callable[..., Any]) -> Callable[..., Bounds]:
    def of_ends(*operands: Bounds) -> Bounds:
        low, high = (float(function(*ends)) for ends in zip(*operands, strict=True))
        return low, high

    return of_ends


def _types(trait: Trait) -> set[str]:
    return {name.rpartition(".")[2] for name in ops.names(trait)}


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
    **dict.fromkeys(_types(Trait.NO_LARGER), _no_larger),
}
_OF_A_DIFFERENCE = {"Sub", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_KEEP_ZERO = _types(Trait.KEEPS_ZERO)
