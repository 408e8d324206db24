"""Operators that broadcast or rearrange, where onnx has no formula for symbolic dims."""

from __future__ import annotations

from typing import Any

from ortkit.shapes.algebra import (
    broadcast,
    broadcast_shapes,
    ceil_divide,
    is_equal,
    maximum,
    unless_zero,
)
from ortkit.shapes.formula import Dim, UndecidedError, product, unknown
from ortkit.shapes.rules.call import Call, Dims

_NUMPY_BROADCASTING_SINCE = 7


def same(call: Call) -> list[Dims]:
    return [call.shape()]


def dropout(call: Call) -> list[Dims]:
    return same(call) * 2


def elementwise(call: Call) -> list[Dims]:
    if call.opset < _NUMPY_BROADCASTING_SINCE and call.get("broadcast"):
        return same(call)
    return [broadcast_shapes(*map(call.shape, range(len(call.inputs))))]


def prelu(call: Call) -> list[Dims]:
    """The runtime lets the slope stretch the input too."""
    return same(call) if call.opset < _NUMPY_BROADCASTING_SINCE else elementwise(call)


def matmul(call: Call) -> list[Dims]:
    return [matmul_shape(call.shape(0), call.shape(1))]


def matmul_shape(left: list[Dim], right: list[Dim]) -> list[Dim]:
    columns = right[-1:] if len(right) > 1 else []
    return [*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *columns]


def einsum(call: Call) -> list[Dims]:
    terms, result = einsum_labels(call)
    sizes: dict[str, list[Dim]] = {}
    for index, term in enumerate(terms):
        for label, dim in zip(term, call.shape(index), strict=True):
            sizes.setdefault(label, []).append(dim)
    return [[broadcast(*sizes[label]) for label in result]]


def einsum_labels(call: Call) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of the inputs and of the result. An ellipsis's count down to 1."""

    def labels(term: str, spread: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *map(str, range(spread if dots else 0, 0, -1)), *after]

    operands, arrow, result = call.get("equation").replace(" ", "").partition("->")
    if not arrow:
        once = (each for each in operands if each.isalpha() and operands.count(each) == 1)
        result = "..." + "".join(sorted(once))
    terms = operands.split(",")
    spreads = [len(call.shape(i)) - len(term.replace("...", "")) for i, term in enumerate(terms)]
    return list(map(labels, terms, spreads)), labels(result, max(spreads))


def reshape(call: Call) -> list[Dims]:
    target = [_target_dim(call, *entry) for entry in enumerate(_required(call, 1, "shape"))]
    if -1 in target:
        others = [dim for dim in target if dim != -1]
        rest = None if None in others else _remainder(call.input(0).shape, others)
        target[target.index(-1)] = rest
    return [target]


def _target_dim(call: Call, axis: int, wanted: Dim | None) -> Any:
    """A 0 copies the input's dim, and so does a formula at the sizes where it comes to 0."""
    if wanted is None or wanted == -1:
        return wanted
    if not call.is_size(wanted):
        return None
    shape = call.input(0).shape
    if call.get("allowzero") or (shape is not None and axis >= len(shape)):
        return wanted
    return unless_zero(wanted, unknown() if shape is None else shape[axis])


def _remainder(shape: tuple[Dim, ...] | None, others: list[Dim]) -> Dim | None:
    if shape is None or 0 in others:
        return None
    dims, divisors = list(shape), []
    for dim in others:  # cancelling first spares dividing one sum by another
        if dim in dims:
            dims.remove(dim)
        else:
            divisors.append(dim)
    return product(dims) // product(divisors)


def flatten(call: Call) -> list[Dims]:
    shape, axis = call.shape(), call.get("axis", 1)
    return [[product(shape[:axis]), product(shape[axis:])]]


def squeeze(call: Call) -> list[Dims | None]:
    shape = call.shape()
    if axes := call.numbers(1, "axes"):
        dropped = {range(len(shape))[axis] for axis in axes}
        return [[dim for axis, dim in enumerate(shape) if axis not in dropped]]
    if any(is_equal(dim, 1) is None for dim in shape):
        return [None]  # onnx would take an empty list of axes to drop nothing
    return [[dim for dim in shape if dim != 1]]


def concat(call: Call) -> list[Dims]:
    shapes = [call.shape(index) for index in range(len(call.inputs))]
    with_items = [shape for shape in shapes if 0 not in shape] or shapes  # the others are skipped
    columns = zip(*with_items, strict=True)
    shape = [min(column, key=lambda dim: not isinstance(dim, int)) for column in columns]
    shape[call.axis(1)] = sum(each[call.axis(1)] for each in shapes)
    return [shape]


def split(call: Call) -> list[Dims]:
    shape, axis, count = call.shape(), call.axis(0), call.output_count
    if not (sizes := call.argument(1, "split")):
        # Without num_outputs the parts must be equal.
        part = ceil_divide(shape[axis], count) if call.get("num_outputs") else shape[axis] // count
        last = shape[axis] - part * (count - 1) if call.get("num_outputs") else part
        sizes = [*[part] * (count - 1), last]
    return [[*shape[:axis], size, *shape[axis + 1 :]] for size in sizes]


def expand(call: Call) -> list[Dims]:
    target = [unknown() if dim is None else dim for dim in _required(call, 1)]
    return [broadcast_shapes(call.shape(), target)]


def tile(call: Call) -> list[Dims]:
    pairs = zip(call.shape(), _required(call, 1), strict=True)
    return [[None if times is None else dim * times for dim, times in pairs]]


def pad(call: Call) -> list[Dims]:
    shape: list[Any] = call.shape()
    pads, axes = _required(call, 1, "pads"), call.numbers(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] = None if before is None or after is None else shape[axis] + before + after
    return [shape]


def arange(call: Call) -> list[Dims]:
    start, limit, step = (call.items(index).item() for index in range(3))
    if not isinstance(step, int) or start is None or limit is None:  # onnx does floats
        raise UndecidedError("its bounds are not known")
    span = limit - start if step > 0 else start - limit
    return [[ceil_divide(span if call.is_size(span) else maximum(span, 0), abs(step))]]


def top_k(call: Call) -> list[Dims]:
    shape: list[Any] = call.shape()
    (shape[call.axis(-1)],) = _required(call, 1, "k")
    return [shape, shape]


def gather_nd(call: Call) -> list[Dims]:
    *outer, depth = call.shape(1)
    return [[*outer, *call.shape()[call.get("batch_dims", 0) + int(depth) :]]]


def non_zero(call: Call) -> list[Dims]:
    return [[len(call.shape()) or None, None]]  # for a scalar, onnx says 0 and the runtime 1


def one_hot(call: Call) -> list[Dims]:
    shape, (depth,) = call.shape(), _required(call, 1)
    axis = call.axis(-1, len(shape) + 1)
    return [[*shape[:axis], int(depth) if isinstance(depth, float) else depth, *shape[axis:]]]


def depth_to_space(call: Call) -> list[Dims]:
    (batch, channels, height, width), block = call.shape(), call.get("blocksize")
    return [[batch, channels // block**2, height * block, width * block]]


def space_to_depth(call: Call) -> list[Dims]:
    (batch, channels, height, width), block = call.shape(), call.get("blocksize")
    return [[batch, channels * block**2, height // block, width // block]]


def filled(call: Call) -> list[Dims]:
    return [_required(call, 0)]


def _required(call: Call, index: int, attribute: str = "") -> list[Any]:
    if (items := call.argument(index, attribute)) is None:
        raise UndecidedError(f"it lacks input {index}")
    return items
